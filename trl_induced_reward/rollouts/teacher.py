"""Rows that a teacher writes for the policy to learn from."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..compute.inference import generate, map_over_ranks, on_every_process
from ..compute.language_model import LanguageModel
from ..compute.sampling import derive_seed, sample
from ..compute.statistics import token_statistics
from ..evaluation.degeneration import is_loop
from ..models.served import ServedModel
from ..protocols import Controller, Decoding, Ids, Probe, Row, Tokens
from ..text.chat_settings import POLICY_SETTINGS
from ..text.encoding import Encoder
from ..text.messages import request
from ..text.vocabularies import SharedVocabulary
from .batch import Batch

Teachers = Callable[[Row], Sequence[Any]]  # the models that teach a row

# In nats for each token. A student that starts within the first learns better from its own samples. One that does not
# picks up the teacher's manner long before its knowledge, so it must come within the second.
MAX_GAP, CAUGHT_UP_GAP = 1.6, 1.0
GAP_ROWS, _GAP_TOKENS = 8, 16


class TeacherRows(Controller):
    """While the student's samples are far from its teacher's, the teacher writes the rows.

    It would otherwise correct text that it would never have written. The student takes over once, for good.
    """

    stored_as = "TeacherRows"

    def __init__(self, teachers: Teachers, policy: LanguageModel, limit: int) -> None:
        self._teachers, self._policy, self._limit = teachers, policy, limit
        self._vocabularies: dict[tuple[Encoder, Encoder], SharedVocabulary | None] = {}
        self._batches: dict[int, Batch] = {}
        self.writes = True

    def measure_gap(self, policy: LanguageModel, rows: Sequence[Row], seed: int, step: int) -> float:
        """The reverse KL for each token on a few short samples, which decides `writes`. All processes must call it."""
        encoder, decoding = policy.encoder, Decoding(min(self._limit, _GAP_TOKENS), temperature=1.0)

        def gaps(part: slice) -> list[tuple[float, int]]:
            own, seeds = self._as_read(rows[part]), [derive_seed(seed, i) for i in range(len(rows))[part]]
            samples, results = sample(policy, [encoder.prompt(row, self._limit) for row in own], decoding, seeds), []
            for teacher, indices in by_teacher(self._teachers, own):
                vocabulary = self._vocabulary(teacher.encoder, encoder)
                read = [retokenised(teacher, vocabulary, encoder, own[i], samples[i].ids) for i in indices]
                scored = (
                    teacher.statistics(read) if isinstance(teacher, ServedModel) else token_statistics(teacher, read)
                )
                for i, row in zip(indices, scored, strict=True):
                    results.append(((samples[i].log_probs.sum() - row.advantages.sum()).item(), len(samples[i].ids)))
            return results

        nats, tokens = map(sum, zip(*map_over_ranks(len(rows), gaps), strict=True))
        self.writes = nats / tokens > (CAUGHT_UP_GAP if step else MAX_GAP)
        return nats / tokens

    def batch(self, step: int, period: range, rows_of: Callable[[int], Sequence[Row]]) -> Batch:
        """The teacher's greedy outputs for this process's rows. It writes a period's at once."""
        if step not in self._batches:
            rows = [row for each in period for row in rows_of(each)]
            whole, size = on_every_process(lambda: self._written(self._as_read(rows))), len(rows) // len(period)
            self._batches = {each: whole.select(range(i * size, (i + 1) * size)) for i, each in enumerate(period)}
        return self._batches.pop(step)

    def state_dict(self) -> dict[str, Any]:
        return {"writes": self.writes}

    def _written(self, rows: Sequence[Row]) -> Batch:
        """A row that loops, or that has no teacher, is masked."""
        policy, written = self._policy, {}
        for teacher, indices in by_teacher(self._teachers, rows):
            decoding, reader = _greedy(teacher, self._limit), teacher.encoder
            prompts = {i: reader.prompt(rows[i], decoding.max_new_tokens) for i in indices}
            distinct = list(dict.fromkeys(prompts.values()))
            seeds = range(len(distinct))
            is_served = isinstance(teacher, ServedModel)
            samples = teacher.sample(distinct, decoding, seeds) if is_served else sample(teacher, distinct, decoding)
            outputs, vocabulary = dict(zip(distinct, samples, strict=True)), self._vocabulary(policy.encoder, reader)
            for i in indices:
                ids = outputs[prompts[i]].ids
                if not is_loop(reader.decode(ids), reader.is_truncated(ids)):
                    written[i] = retokenised(policy, vocabulary, reader, rows[i], ids)
        filler = Tokens(policy.encoder.stop_ids[:1], policy.encoder.stop_ids[:1])
        tokens = [written.get(i, filler) for i in range(len(rows))]
        weights = torch.cat([torch.full((len(row.completion),), float(i in written)) for i, row in enumerate(tokens)])
        return Batch(tokens, weights, [len(row.completion) if i in written else 0 for i, row in enumerate(tokens)])

    def _as_read(self, rows: Sequence[Row]) -> list[Row]:
        return [{**row, POLICY_SETTINGS: self._policy.encoder.chat_settings} for row in rows]

    def _vocabulary(self, reader: Encoder, writer: Encoder) -> SharedVocabulary | None:
        if (key := (reader, writer)) not in self._vocabularies:
            self._vocabularies[key] = SharedVocabulary.of(reader, writer)
        return self._vocabularies[key]


def retokenised(reader: Any, vocabulary: SharedVocabulary | None, writer: Encoder, row: Row, ids: Ids) -> Tokens:
    """What one model wrote, in another's tokens. `vocabulary` is the one that they share, if any."""
    if vocabulary is None:
        return reader.encoder.located_pair(row, writer.decode(ids), stop=not writer.is_truncated(ids))[0]
    read = vocabulary.read(row, ids, reader.vocabulary_size)
    return Tokens(reader.encoder.prompt(row, len(read)), read)


def teachers_outputs(teachers: Teachers, rows: Sequence[Row], limit: int) -> Probe:
    """What each row's first teacher writes for it, greedily. All processes must call it."""
    prompts, outputs = [], []
    for teacher, indices in by_teacher(teachers, rows):
        own = [rows[i] for i in indices]
        prompts += [request(row["prompt"]) for row in own]
        outputs += [teacher.encoder.decode(ids) for ids in generate(teacher, own, _greedy(teacher, limit))]
    return Probe(prompts, outputs, 0.0, 0.0)


def by_teacher(teachers: Teachers, rows: Sequence[Row]) -> list[tuple[Any, list[int]]]:
    """Each row's first teacher, with the indices of its rows."""
    groups: dict[int, tuple[Any, list[int]]] = {}
    for index, row in enumerate(rows):
        for teacher in teachers(row)[:1]:
            groups.setdefault(id(teacher), (teacher, []))[1].append(index)
    return list(groups.values())


def _greedy(teacher: Any, limit: int) -> Decoding:
    return Decoding(limit if limit < teacher.encoder.max_length else teacher.encoder.max_length // 2)
