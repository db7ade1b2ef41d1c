"""Moves rows into and out of Arrow tables without changing their values.

An Arrow column has one type. It would give each tool call the arguments of all the others, and turn 2 into 2.0 beside
0.5. A column that Arrow would change is therefore stored as JSON text, which `datasets` decodes when a row is read.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow
from datasets import Features, Json

from .rows import Row

JSON = pyarrow.json_()
_TOOL_FIELDS = ("tools", "tool_calls")


class _ExactJson(Json):
    """The parser of `datasets.Json` reads 0.3 as 0.30000000000000004, which a model would then learn to write."""

    def decode_example(self, example_data: str | None, **_: Any) -> Any:
        return None if example_data is None else json.loads(example_data)


def column_types(rows: Sequence[Row]) -> dict[str, pyarrow.DataType]:
    """For each column, an Arrow type that holds its values exactly."""
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: _exact_type([row.get(name) for row in rows]) for name in names}


def _exact_type(values: list[Any]) -> pyarrow.DataType:
    try:
        array = pyarrow.array(values)
    except (pyarrow.ArrowException, OverflowError):
        return JSON
    # Unlike ==, repr tells 2 from 2.0, and notices the order of a dictionary's keys.
    is_exact = array.type == pyarrow.string() or list(map(repr, array.to_pylist())) == list(map(repr, values))
    return array.type if is_exact else JSON


def common_type(first: pyarrow.DataType | None, second: pyarrow.DataType) -> pyarrow.DataType:
    """The exact type of a column whose two parts have these types."""
    if first in (None, pyarrow.null()):
        return second
    return first if second in (first, pyarrow.null()) else JSON


def features_of(types: Mapping[str, pyarrow.DataType]) -> Features:
    plain = Features.from_arrow_schema(pyarrow.schema(types.items()))
    return Features({name: _ExactJson() if kind == JSON else plain[name] for name, kind in types.items()})


def to_table(rows: Sequence[Row], types: Mapping[str, pyarrow.DataType]) -> pyarrow.Table:
    columns = {}
    for name, kind in types.items():
        values = [row.get(name) for row in rows]
        if kind == JSON:
            values = [None if value is None else json.dumps(value, ensure_ascii=False, default=str) for value in values]
        columns[name] = pyarrow.array(values, kind)
    return pyarrow.table(columns)


def from_table(table: pyarrow.Table | pyarrow.RecordBatch) -> Iterator[Row]:
    """The rows of a Parquet file or a Hub data set, with their JSON columns decoded."""
    for row in table.to_pylist():
        yield {field.name: _value(row[field.name], field.type, field.name in _TOOL_FIELDS) for field in table.schema}


def _value(value: Any, kind: pyarrow.DataType, is_tool: bool) -> Any:
    """An Arrow struct cannot omit a field. So in a tool's call or schema, a null field means an absent one."""
    if value is None:
        return None
    if kind == JSON:
        return json.loads(value)
    if isinstance(value, dict) and pyarrow.types.is_struct(kind):
        fields = [(field, is_tool or field.name in _TOOL_FIELDS) for field in kind]
        kept = [(field, in_tool) for field, in_tool in fields if value[field.name] is not None or not in_tool]
        return {field.name: _value(value[field.name], field.type, in_tool) for field, in_tool in kept}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_value(item, kind.value_type, is_tool) for item in value]
    return value
