"""Rows that a frozen model writes for the policy to learn from."""

from collections.abc import Callable, Sequence
from typing import Any

from ..compute.inference import generate
from ..compute.language_model import LanguageModel
from ..protocols import Decoding, Probe, Rollout, Row, Tokens
from ..text.messages import request
from ..text.vocabularies import SharedVocabulary

Teachers = Callable[[Row], Sequence[Any]]  # the models that teach a row


def in_policys_tokens(policy: LanguageModel, vocabulary: SharedVocabulary | None, written: Rollout) -> Tokens:
    """What another model wrote, as the policy would write it. `vocabulary` is the one that they share, if any."""
    if vocabulary is None:
        return policy.encoder.located_pair(written.row, written.text, stop=not written.truncated)[0]
    ids = vocabulary.read(written.row, written.tokens.completion, policy.vocabulary_size)
    return Tokens(policy.encoder.prompt(written.row, len(ids)), ids)


def teachers_outputs(teachers: Teachers, rows: Sequence[Row], limit: int) -> Probe:
    """What each row's first teacher writes for it, greedily. All processes must call it."""
    prompts, outputs = [], []
    for teacher, indices in by_teacher(teachers, rows):
        own = [rows[i] for i in indices]
        written = generate(teacher, own, Decoding(min(limit, teacher.encoder.max_length // 2)))
        prompts += [request(row["prompt"]) for row in own]
        outputs += [teacher.encoder.decode(ids) for ids in written]
    return Probe(prompts, outputs, 0.0, 0.0)


def by_teacher(teachers: Teachers, rows: Sequence[Row]) -> list[tuple[Any, list[int]]]:
    groups: dict[int, tuple[Any, list[int]]] = {}
    for index, row in enumerate(rows):
        for teacher in teachers(row)[:1]:
            groups.setdefault(id(teacher), (teacher, []))[1].append(index)
    return list(groups.values())
