"""Rows that a teacher writes for the policy to learn from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from ..compute.inference import generate, map_over_ranks, on_every_process
from ..compute.language_model import LanguageModel
from ..compute.sampling import derive_seed
from ..evaluation.degeneration import is_loop
from ..protocols import Decoding, Ids, Rollout, Row, Tokens
from ..text.chat_settings import POLICY_SETTINGS
from ..text.encoding import Encoder
from ..text.messages import replies, request
from ..text.tool_calls import lead_in_ids, read_episode, reply_ids, shared_vocabulary
from ..text.vocabularies import SharedVocabulary
from .batch import Batch
from .buffer import rollout_of
from .episodes import Episodes

Teachers = Callable[[Row], Sequence[Any]]  # the models that teach a row

# These limits on the reverse KL are in nats per token. A student that starts below `MAX_GAP` learns better from its own
# samples. Any other student learns the teacher's style long before its knowledge, so it must reach `CAUGHT_UP_GAP`.
MAX_GAP, CAUGHT_UP_GAP = 1.6, 1.0
GAP_ROWS, _GAP_TOKENS = 8, 16


class TeacherRows:
    """Lets the teacher write the training rows while the student is far from the teacher.

    Otherwise the teacher would score text that it would never write. Once the student takes over, it never hands back.
    """

    stored_as = "TeacherRows"

    def __init__(self, teachers: Teachers, policy: LanguageModel, limit: int, episodes: Episodes | None = None) -> None:
        self._teachers, self._policy, self._limit, self._episodes = teachers, policy, limit, episodes
        self._vocabularies: dict[tuple[Encoder, Encoder], SharedVocabulary | None] = {}
        self._batches: dict[int, Batch] = {}
        self.writes = True

    def measure_gap(self, policy: LanguageModel, rows: Sequence[Row], seed: int, step: int) -> float:
        """The reverse KL for each token on a few short samples, which decides `writes`. All processes must call it."""
        encoder, decoding = policy.encoder, Decoding(min(self._limit, _GAP_TOKENS), temperature=1.0)

        def gaps(part: slice) -> list[tuple[float, int, bool]]:
            own, seeds = self._as_read(rows[part]), [derive_seed(seed, i) for i in range(len(rows))[part]]
            if self._episodes:  # a whole reply, since a part of a tool call cannot be rewritten for the teacher
                whole = replace(decoding, max_new_tokens=self._limit)
                samples = self._episodes.play(encoder, policy.sample, own, seeds, whole, first_reply_only=True)
            else:
                prompts = [encoder.prompt(row, self._limit) for row in own]
                drawn = zip(own, prompts, policy.sample(prompts, decoding, seeds), strict=True)
                samples = [rollout_of(encoder, *each, None) for each in drawn]
            results = []
            for teacher, indices in by_teacher(self._teachers, own):
                read = [self._read_by(teacher, encoder, samples[i]) for i in indices]
                for i, row in zip(indices, teacher.statistics(read), strict=True):
                    log_probs = samples[i].log_probs
                    results.append(
                        ((log_probs.sum() - row.advantages.sum()).item(), len(log_probs), _calls_a_tool(samples[i]))
                    )
            return results

        nats, tokens, calls = map(sum, zip(*map_over_ranks(len(rows), gaps), strict=True))
        self.writes = nats / tokens > (CAUGHT_UP_GAP if step else MAX_GAP)
        if self._episodes and not (self.writes or calls):  # a student cannot learn about calls that it never makes
            self.writes = any(map_over_ranks(len(rows), lambda part: self._would_call(rows[part])))
        return nats / tokens

    def batch(self, step: int, period: range, requests: Callable[[int], Sequence[tuple[Row, int]]]) -> Batch:
        """The teacher's greedy outputs for this process's rows. All steps up to the next sync are generated at once."""
        if step not in self._batches:
            rows, seeds = zip(*(request for each in period for request in requests(each)), strict=True)
            whole, size = on_every_process(lambda: self._written(self._as_read(rows), seeds)), len(rows) // len(period)
            self._batches = {each: whole.select(range(i * size, (i + 1) * size)) for i, each in enumerate(period)}
        return self._batches.pop(step)

    def state_dict(self) -> dict[str, Any]:
        return {"writes": self.writes}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.writes = state["writes"]

    def _written(self, rows: Sequence[Row], seeds: Sequence[int]) -> Batch:
        """A row that loops, or that has no teacher, is masked."""
        groups = by_teacher(self._teachers, rows)
        teacher_of = {i: teacher for teacher, indices in groups for i in indices}
        taught_rows, taught_seeds = [rows[i] for i in teacher_of], [seeds[i] for i in teacher_of]

        def write(places: Sequence[int]) -> list[Rollout]:
            own_rows, own_seeds = [taught_rows[i] for i in places], [taught_seeds[i] for i in places]
            outputs: dict[int, Rollout] = {}
            for teacher, indices in by_teacher(self._teachers, own_rows):
                own = self._write(teacher, [own_rows[i] for i in indices], [own_seeds[i] for i in indices])
                outputs.update(zip(indices, own, strict=True))
            return [outputs[i] for i in range(len(places))]

        episodes, written = self._episodes, {}
        outputs = episodes.once(taught_rows, taught_seeds, write) if episodes else write(range(len(taught_rows)))
        for (i, teacher), output in zip(teacher_of.items(), outputs, strict=True):
            if not is_loop(output.text, output.truncated):
                written[i] = self._read_by(self._policy, teacher.encoder, output)
        filler = Tokens(self._policy.encoder.stop_ids[:1], self._policy.encoder.stop_ids[:1])
        tokens = [written.get(i, filler) for i in range(len(rows))]
        weights = torch.cat([torch.full((len(row.completion),), float(i in written)) for i, row in enumerate(tokens)])
        counts = [len(row.completion) if i in written else 0 for i, row in enumerate(tokens)]
        by_row = dict(zip(teacher_of, outputs, strict=True))  # for the logs of tool calls
        rollouts = [by_row[i] for i in range(len(rows))] if len(by_row) == len(rows) else []
        return Batch(tokens, weights, counts, rollouts=rollouts)

    def _would_call(self, rows: Sequence[Row]) -> list[bool]:
        """Whether the teachers' first replies to these rows call a tool. No tool runs."""
        assert self._episodes
        first = []
        for teacher, indices in by_teacher(self._teachers, rows):
            own, decoding = [rows[i] for i in indices], _greedy(teacher, self._limit)
            first += self._episodes.play(teacher.encoder, teacher.sample, own, indices, decoding, first_reply_only=True)
        return list(map(_calls_a_tool, first))

    def _write(self, teacher: Any, rows: Sequence[Row], seeds: Sequence[int]) -> list[Rollout]:
        """The teacher's greedy outputs, in its own tokens."""
        encoder, decoding = teacher.encoder, _greedy(teacher, self._limit)
        if self._episodes:
            return self._episodes.play(encoder, teacher.sample, rows, seeds, decoding)
        prompts = [encoder.prompt(row, decoding.max_new_tokens) for row in rows]
        distinct = list(dict.fromkeys(prompts))
        samples = dict(zip(distinct, teacher.sample(distinct, decoding, range(len(distinct))), strict=True))
        outputs = (rollout_of(encoder, row, ids, samples[ids], None) for row, ids in zip(rows, prompts, strict=True))
        return [output._replace(row=row) for output, row in zip(outputs, rows, strict=True)]

    def _read_by(self, reader: Any, writer: Encoder, output: Rollout) -> Tokens:
        """What one model wrote, in another's tokens."""
        row, encoder, vocabulary = output.row, reader.encoder, self._vocabulary(reader.encoder, writer)
        if output.episode is None:
            return retokenised(reader, vocabulary, writer, row, output.tokens.completion)
        read = [
            vocabulary.read(row, ids, reader.vocabulary_size)
            if vocabulary
            else lead_in_ids(encoder, writer, row)
            + reply_ids(encoder, writer, row, message, ids, not writer.is_truncated(ids))
            for message, (_, ids) in zip(replies(output.episode.messages), output.tokens.turns, strict=True)
        ]
        return read_episode(encoder, row, output.episode.messages, read)

    def _as_read(self, rows: Sequence[Row]) -> list[Row]:
        return [{**row, POLICY_SETTINGS: self._policy.encoder.chat_settings} for row in rows]

    def _vocabulary(self, reader: Encoder, writer: Encoder) -> SharedVocabulary | None:
        if (key := (reader, writer)) not in self._vocabularies:
            self._vocabularies[key] = (shared_vocabulary if self._episodes else SharedVocabulary.of)(reader, writer)
        return self._vocabularies[key]


def retokenised(reader: Any, vocabulary: SharedVocabulary | None, writer: Encoder, row: Row, ids: Ids) -> Tokens:
    """What one model wrote, in another's tokens. `vocabulary` is the one that they share, if any."""
    if vocabulary is None:
        return reader.encoder.located_pair(row, writer.decode(ids), stop=not writer.is_truncated(ids))[0]
    read = vocabulary.read(row, ids, reader.vocabulary_size)
    return Tokens(reader.encoder.prompt(row, len(read)), read)


def teachers_outputs(teachers: Teachers, rows: Sequence[Row], limit: int) -> tuple[list[str], list[str], list[bool]]:
    """The prompts, their first teachers' greedy outputs, and whether each was cut. All processes must call it."""
    prompts, outputs, truncated = list[str](), list[str](), list[bool]()
    for teacher, indices in by_teacher(teachers, rows):
        own = [rows[i] for i in indices]
        written = generate(teacher, own, _greedy(teacher, limit))
        prompts += [request(row["prompt"]) for row in own]
        outputs += map(teacher.encoder.decode, written)
        truncated += map(teacher.encoder.is_truncated, written)
    return prompts, outputs, truncated


def by_teacher(teachers: Teachers, rows: Sequence[Row]) -> list[tuple[Any, list[int]]]:
    """Each row's first teacher, with the indices of its rows."""
    groups: dict[int, tuple[Any, list[int]]] = {}
    for index, row in enumerate(rows):
        for teacher in teachers(row)[:1]:
            groups.setdefault(id(teacher), (teacher, []))[1].append(index)
    return list(groups.values())


def _calls_a_tool(rollout: Rollout) -> bool:
    return bool(rollout.episode and rollout.episode.messages[0].get("tool_calls"))


def _greedy(teacher: Any, limit: int) -> Decoding:
    return Decoding(limit if limit < teacher.encoder.max_length else teacher.encoder.max_length // 2)
