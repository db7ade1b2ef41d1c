"""Reads a judge's questions and their weights. A rubric that could be read in two ways is refused."""

import json
import logging
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import regex
import yaml

from ...data.readers import reader_for
from ...storage.files import PathLike
from ...text.messages import template_fields

logger = logging.getLogger(__name__)

Rubric = dict[str, float]

_LIST_FIELDS = {"questions", "criteria", "rubric", "rubrics"}
_QUESTION_FIELDS = {"question", "criterion", "description", "requirement", "text", *_LIST_FIELDS}
_WEIGHT_FIELDS = {"weight", "weights", "points", "point", "score"}
_LABEL_FIELDS = {"id", "name", "title", "tags"}  # published rubrics have these, and they change no score
_FIELDS = _QUESTION_FIELDS | _WEIGHT_FIELDS | _LABEL_FIELDS
_FORMS = "a question, a list of questions, {question: weight}, or a list of {'criterion': ..., 'points': ...}"

_SENTENCE = regex.compile(r"[?？؟]|\{|\p{STerm}\W*$")
_WEIGHT_IN_TEXT = regex.compile(r"^[(\[]?[-+−]\d|(?:[?？؟\t].*|(?<!\w)[-+−])\d\P{STerm}*$")
_LONGEST_TOTAL = 3  # words in the label of a row that adds up the others


def as_rubric(given: Any) -> Rubric:
    """Each question with its weight. JSON text is parsed first, and the weights of a repeated question add up."""
    rubric: Rubric = {}
    for question, weight in _items(given):
        if not isinstance(question, str) or not any(map(str.isalpha, question)):
            raise ValueError(f"A rubric's question must be text, not {question!r:.80}.")
        if "{completion}" in question:
            raise ValueError(
                f"The question {question!r:.80} names {{completion}}. The judge always reads the completion, so call "
                "it 'the reply'. A data set's own answer is {reference}."
            )
        if (number := _number(weight)) is None:
            raise ValueError(
                f"The weight of {question!r:.80} must be a number, not {weight!r:.80}. A rubric is {_FORMS}."
            )
        rubric[question.strip()] = rubric.get(question.strip(), 0.0) + number
    if rubric and not any(rubric.values()):
        raise ValueError("Every weight in the rubric is 0, so there is nothing to score.")
    return rubric


def named_columns(rubric: Rubric) -> list[str]:
    return list(dict.fromkeys(name for question in rubric for name in template_fields(question)))


def read_rubric(file: PathLike) -> Rubric:
    """Read a JSON or YAML file, a text file with one question on each line, or a table with one in each row."""
    path = Path(file)
    try:
        rubric = as_rubric(_contents(path))
        named_columns(rubric)
        _require_only_questions(rubric)
    except (json.JSONDecodeError, yaml.YAMLError) as error:
        raise ValueError(f"{path} is not valid {path.suffix[1:].upper()}: {error}") from None
    except ValueError as error:
        raise ValueError(str(error) if str(error).startswith(str(path)) else f"{path}: {error}") from None
    if not rubric:
        raise ValueError(f"{path} holds no question.")
    return rubric


def _contents(path: Path) -> Any:
    if path.suffix.lower() == ".json":
        return json.loads(path.read_bytes(), object_pairs_hook=_without_loss)
    if path.suffix.lower() in (".yaml", ".yml"):
        return yaml.load(path.read_bytes(), _YamlLoader)
    if path.suffix.lower() == ".txt":
        return [line for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    rows = [row for _, row in reader_for(path)(path, _QUESTION_FIELDS | _WEIGHT_FIELDS)]
    if rows and path.suffix.lower() != ".jsonl" and not _fields(rows[0]).keys() & _QUESTION_FIELDS:
        raise ValueError(f"The table needs a header with 'question' and 'weight'. Its columns are {list(rows[0])}.")
    return rows


def _without_loss(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    """A file's mapping. A repeated key would replace the first one, and a null weight would drop its question."""
    mapping = {}
    for key, value in pairs:
        if str(key) in mapping:
            raise ValueError(f"{key!r:.80} occurs twice in one mapping. Keep one.")
        mapping[str(key)] = "" if value is None else value
    return mapping


class _YamlLoader(yaml.BaseLoader):
    """Every value stays text, so that "No" does not become False."""

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        return _without_loss(self.construct_pairs(node, deep))


def _require_only_questions(rubric: Rubric) -> None:
    """A file may hold a title, a total, or a weight typed after its question. None of these may be asked."""
    has_sentences, weights = any(map(_SENTENCE.search, rubric)), rubric.values()
    totals = sum(weights), sum(map(abs, weights)), sum(weight for weight in weights if weight > 0)
    for text, weight in rubric.items():
        if weight == 1 and _WEIGHT_IN_TEXT.search(text):
            raise ValueError(
                f"{text!r:.80} seems to include its weight. Use a table with the columns 'question' and 'weight', "
                "or end the question with a question mark."
            )
        adds_up = len(rubric) > 2 and any(math.isclose(2 * weight, total) for total in totals)
        if not _SENTENCE.search(text) and (has_sentences or (adds_up and len(text.split()) <= _LONGEST_TOTAL)):
            raise ValueError(
                f"{text!r:.80} may be a title or a total. Remove it, or, if the judge should be asked it, end it with "
                "a question mark or a full stop."
            )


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
    elif isinstance(given, Mapping) and _fields(given).keys() & _FIELDS:
        yield from _record_items(_fields(given))
    elif isinstance(given, Mapping):
        yield from ((question, weight) for question, weight in given.items() if weight is not None)
    elif isinstance(given, list | tuple):
        records = [_fields(item).keys() for item in given if isinstance(item, Mapping)]
        if len({bool(names & _WEIGHT_FIELDS) for names in records if names & _QUESTION_FIELDS}) > 1:
            raise ValueError("Some of the rubric's criteria have a weight and some have none. Give each one a weight.")
        for item in given:
            is_pair = isinstance(item, list | tuple) and len(item) == 2 and _number(item[1]) is not None
            yield from [tuple(item)] if is_pair else _items(item)
    elif given is not None:
        raise ValueError(f"A rubric is {_FORMS}, not {given!r:.80}.")


def _fields(given: Mapping[Any, Any]) -> dict[str, Any]:
    """The fields by their lowercase names, without the None that a data set gives to a field that a row lacks."""
    present = {key: value for key, value in given.items() if value is not None}
    fields = {str(key).strip().lower(): value for key, value in present.items()}
    if len(fields) < len(present) and fields.keys() & _FIELDS:
        raise ValueError(f"Two of the rubric's fields have the same name: {list(present)}.")
    return fields


def _record_items(fields: dict[str, Any]) -> Iterator[tuple[Any, Any]]:
    """The questions of one criterion, one table row, or a whole rubric with named fields."""
    if unknown := [name for name in fields if name not in _FIELDS]:
        raise ValueError(
            f"The rubric has the unknown field or column {unknown[0]!r:.80}. If it holds the weights, name it 'weight' "
            "and make each penalty negative. If it holds the questions, name it 'question'. Otherwise remove it."
        )
    holds_list = any(not isinstance(fields[name], str) for name in fields.keys() & _LIST_FIELDS)
    labels = _LABEL_FIELDS | {"description"} if holds_list else _LABEL_FIELDS
    asking, weighing = (sorted(fields.keys() & names - labels) for names in (_QUESTION_FIELDS, _WEIGHT_FIELDS))
    if len(asking) != 1 or len(weighing) > 1:
        raise ValueError(
            f"A criterion needs one field with its question and at most one with its weight, and has {list(fields)}. "
            "Keep only 'question' and 'weight'."
        )
    for name in fields.keys() & labels:
        _report_unread(name)
    questions, weights = fields[asking[0]], fields[weighing[0]] if weighing else None
    if weights is None:
        yield from _items(questions)
    elif isinstance(questions, str):
        yield questions, weights
    elif isinstance(weights, list | tuple) and isinstance(questions, list | tuple) and len(weights) == len(questions):
        yield from zip(questions, weights, strict=True)
    else:
        raise ValueError(f"A rubric needs a weight for each of its questions, and has {weights!r:.80}.")


@cache
def _report_unread(field: str) -> None:
    logger.warning(f"The judge does not read a rubric's {field!r}. It reads only the questions and their weights.")


def _number(given: Any) -> float | None:
    with suppress(TypeError, ValueError):
        if not isinstance(given, bool) and math.isfinite(number := float(given)):
            return number
    return None
