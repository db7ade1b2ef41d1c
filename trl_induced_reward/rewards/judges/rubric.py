"""A judge's questions and their weights, from the forms in which people write them and data sets publish them."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from ...data.readers import reader_for
from ...storage.files import PathLike
from ...text.messages import template_fields

Rubric = dict[str, float]

_QUESTION_KEYS = ("question", "questions", "criterion", "criteria", "description", "requirement", "text", "title")
_WEIGHT_KEYS = ("weight", "weights", "points", "point", "score")
_FORMS = "a question, a list of questions, {question: weight}, or a list of {'criterion': ..., 'points': ...}"


def as_rubric(given: Any) -> Rubric:
    """Each question with its weight. JSON text stands for its value, and a repeated question's weights add up."""
    rubric: Rubric = {}
    for question, weight in _items(given):
        if not isinstance(question, str) or not question.strip():
            raise ValueError(f"A rubric's question must be text, not {question!r:.80}.")
        if "{completion}" in question:
            raise ValueError(
                f"The question {question!r:.80} names {{completion}}. The judge always reads the completion, so call "
                "it 'the reply'. A data set's own answer is {reference}."
            )
        rubric[question.strip()] = rubric.get(question.strip(), 0.0) + _weight(question, weight)
    if rubric and not any(rubric.values()):
        raise ValueError("Every weight in the rubric is 0, so there is nothing to score.")
    return rubric


def named_columns(rubric: Rubric) -> list[str]:
    return list(dict.fromkeys(name for question in rubric for name in template_fields(question)))


def read_rubric(file: PathLike) -> Rubric:
    """A rubric in JSON or YAML, a text file with a question on each line, or a table with a row for each."""
    path = Path(file)
    try:
        if path.suffix.lower() == ".json":
            given = json.loads(path.read_bytes())
        elif path.suffix.lower() in (".yaml", ".yml"):
            given = yaml.load(path.read_bytes(), yaml.BaseLoader)  # all text, so that "No" is not False
        elif path.suffix.lower() == ".txt":
            given = [line for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
        else:
            given = [row for _, row in reader_for(path)(path, {*_QUESTION_KEYS, *_WEIGHT_KEYS})]
        rubric = as_rubric(given)
        named_columns(rubric)
    except (ValueError, yaml.YAMLError) as error:
        raise ValueError(f"{path}: {error}") from None
    if not rubric:
        raise ValueError(f"{path} holds no question.")
    return rubric


def _items(given: Any) -> Iterator[tuple[Any, Any]]:
    if hasattr(given, "tolist"):  # a column of pandas
        given = given.tolist()
    if isinstance(given, str) and given.lstrip().startswith(("[", "{")):
        with suppress(json.JSONDecodeError):  # a question may begin with a column's name
            given = json.loads(given)
        if isinstance(given, str) and given.lstrip().startswith(("[{", "['", '["', "{'", '{"')):
            raise ValueError(f"The rubric {given!r:.80} is not valid JSON.")
    if isinstance(given, str):
        if given.strip():
            yield given, 1
    elif isinstance(given, Mapping):
        yield from _mapping_items({key: value for key, value in given.items() if value is not None})  # Arrow's filling
    elif isinstance(given, list | tuple):
        for item in given:
            is_pair = isinstance(item, list | tuple) and len(item) == 2 and isinstance(item[1], int | float)
            yield from [tuple(item)] if is_pair else _items(item)
    elif given is not None:
        raise ValueError(f"A rubric is {_FORMS}, not {given!r:.80}.")


def _mapping_items(given: dict[Any, Any]) -> Iterator[tuple[Any, Any]]:
    fields = {str(key).strip().lower(): value for key, value in given.items()}
    questions = next((fields[key] for key in (*_QUESTION_KEYS, "rubric", "rubrics") if key in fields), None)
    weights = next((fields[key] for key in _WEIGHT_KEYS if key in fields), None)
    if questions is None:
        yield from given.items()
    elif weights is None:
        if unread := [key for key, value in fields.items() if isinstance(value, int | float) and "id" not in key]:
            raise ValueError(f"A criterion has a number {unread[0]!r} and no weight. Call its weight 'weight'.")
        yield from _items(questions)
    elif isinstance(questions, str):
        yield questions, weights
    elif isinstance(weights, list | tuple) and len(weights) == len(questions):
        yield from zip(questions, weights, strict=True)
    else:
        raise ValueError(f"A rubric needs a weight for each of its questions, and has {weights!r:.80}.")


def _weight(question: str, given: Any) -> float:
    with suppress(TypeError, ValueError):
        if math.isfinite(weight := float(given)):
            return weight
    raise ValueError(f"The weight of {question!r:.80} must be a number, not {given!r:.80}. A rubric is {_FORMS}.")
