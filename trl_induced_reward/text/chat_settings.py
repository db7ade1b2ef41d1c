"""Merges the `chat_template_kwargs` and `tools` of a row, a model and the policy into a chat template's keywords."""

import json
from collections.abc import Mapping
from typing import Any

from ..protocols import Row

ChatSettings = dict[str, Any]  # keywords of `apply_chat_template`

# The column in which a trainer tells its rewards the settings with which the policy read each row.
POLICY_SETTINGS = "policy_chat_settings"
_OURS = ("conversation", "tokenize", "return_dict", "return_tensors", "continue_final_message")


def chat_settings(chat_template_kwargs: Any = None, tools: Any = None) -> ChatSettings:
    """Either argument may be JSON text, and a tool may be a function. None counts as absent, as it does in Arrow."""
    kwargs = _parsed(chat_template_kwargs, "chat_template_kwargs", Mapping, '{"enable_thinking": false}') or {}
    settings = {name: value for name, value in kwargs.items() if value is not None}
    if reserved := sorted(settings.keys() & _OURS):
        raise ValueError(f"chat_template_kwargs cannot set {', '.join(reserved)}.")
    tools = _parsed(tools or settings.pop("tools", None), "tools", list | tuple, '[{"type": "function", ...}]')
    return settings | ({"tools": [_schema(tool) for tool in tools]} if tools else {})


def settings_for(row: Row, own: ChatSettings) -> ChatSettings:
    """The row's settings override the model's own, which override the policy's."""
    tools = row.get("tools")
    first = tools[0] if tools and isinstance(tools, list) else tools
    if not isinstance(first, Mapping) and not callable(first) and not str(first).lstrip().startswith(("[", "{")):
        tools = None  # the column is named `tools`, but holds no schemas
    return {**(row.get(POLICY_SETTINGS) or {}), **own, **chat_settings(row.get("chat_template_kwargs"), tools)}


def _parsed(value: Any, name: str, kind: Any, example: str) -> Any:
    try:
        parsed = json.loads(value) if value and isinstance(value, str) else value or None
    except json.JSONDecodeError:
        parsed = value
    if parsed is not None and not isinstance(parsed, kind):
        raise ValueError(f"{name} must be like {example}, not {value!r:.80}.")
    return parsed


def _schema(tool: Any) -> dict[str, Any]:
    if callable(tool):
        from transformers.utils import get_json_schema

        return get_json_schema(tool)
    return _without_nulls(_parsed(tool, "A tool", Mapping, '{"type": "function", ...}'))


def _without_nulls(schema: Any) -> Any:
    if not isinstance(schema, Mapping):
        return schema
    return {name: _without_nulls(value) for name, value in schema.items() if value is not None or name == "default"}
