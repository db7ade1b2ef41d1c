"""Lets a reward read a trainer's sample as the policy wrote it: with the same prompt, ids and special tokens."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from itertools import groupby
from typing import Any
from weakref import WeakKeyDictionary

from transformers import Trainer

from ...protocols import Ids, Row, Span, Text, Tokens, Turns
from ...text.chat import reasoning_of
from ...text.chat_settings import POLICY_SETTINGS, ChatSettings, chat_settings
from ...text.encoding import Encoder
from ...text.messages import answer, as_messages, replies

_POLICY_ENCODERS: WeakKeyDictionary[Any, Encoder] = WeakKeyDictionary()  # by trainer


def _stock_trainer(columns: Mapping[str, Any]) -> Any:
    """The TRL trainer that is calling a reward, or None.

    TRL passes a reward neither the tokenizer nor the chat settings. GRPO and RLOO pass `log_metric`, a bound method of
    the trainer. OnlineDPO passes only its state, so its trainer is the caller that holds that state.
    """
    if (state := columns.get("trainer_state")) is None or "completion_truncated" in columns:
        return None
    candidate, frame = getattr(columns.get("log_metric"), "__self__", None), inspect.currentframe()
    while not (isinstance(candidate, Trainer) and candidate.state is state):
        if not (frame := frame and frame.f_back):
            return None
        candidate = frame.f_locals.get("self") if "self" in frame.f_code.co_varnames else None
    return candidate


def with_tags(encoder: Encoder, completion: Text, ids: Sequence[int]) -> Text:
    """The completion with the special tokens that the policy wrote, if TRL has decoded it without them."""
    [reply, *more] = as_messages(completion, "assistant")
    tagged, bare = encoder.decode(ids), encoder.decode(ids, special=False)
    if more or tagged == bare or reply.get("content") != bare or reply.keys() - {"role", "content"}:
        return completion
    return tagged if isinstance(completion, str) else [{**reply, "content": tagged}]


def reading_tags(method: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a reward's `score` or `__call__` see special tokens, such as `<answer>`, under TRL's trainers too."""

    @wraps(method)
    def with_tagged_completions(*args: Any, **call: Any) -> Any:
        given, sampled = args[2] if len(args) > 2 else call.get("completions"), call.get("completion_ids")
        if not (trainer := _stock_trainer(call)) or given is None or sampled is None or len(given) != len(sampled):
            return method(*args, **call)
        if trainer not in _POLICY_ENCODERS:
            _POLICY_ENCODERS[trainer] = Encoder(trainer.model, trainer.processing_class)
        tagged = [with_tags(_POLICY_ENCODERS[trainer], text, ids) for text, ids in zip(given, sampled, strict=True)]
        if len(args) > 2:  # after the reward itself and the prompts
            return method(*args[:2], tagged, *args[3:], **call)
        return method(*args, **call | {"completions": tagged})

    return with_tagged_completions


def trainer_settings(trainer: Any) -> ChatSettings:
    """The chat settings of one of TRL's online trainers. They always open a new turn after the prompt."""
    settings = chat_settings(trainer.chat_template_kwargs, getattr(trainer, "tools", None))
    if stand_in := getattr(trainer, "chat_template", None):
        settings["chat_template"] = {str(trainer.processing_class.chat_template): stand_in}
    return {**settings, "add_generation_prompt": True}


def with_policy_settings(rows: list[Row], columns: Mapping[str, Any], encoder: Encoder) -> list[Row]:
    """The rows with the chat settings of TRL's trainer, so that a reward model reads the policy's prompt."""
    called_by_stock_trainer = "trainer_state" in columns and "completion_truncated" not in columns
    if not called_by_stock_trainer or not encoder.chat or all(isinstance(row["prompt"], str) for row in rows):
        return rows
    trainer = getattr(columns.get("log_metric"), "__self__", None)
    if not hasattr(trainer, "chat_template_kwargs"):
        if not encoder.chat_settings and "enable_thinking" in str(encoder.tokenizer.chat_template):
            encoder.warn(
                "This trainer does not tell its rewards its chat_template_kwargs or tools. If it has any, such as "
                "enable_thinking, give the reward the same."
            )
        return rows
    settings = trainer_settings(trainer)
    if taken := sorted(settings.keys() - encoder.chat_settings.keys() - {"add_generation_prompt", "chat_template"}):
        encoder.warn(f"The reward reads prompts with the trainer's {', '.join(taken)}, as the policy does.")
    if any(row.get("chat_template_kwargs") or row.get("tools") for row in rows):
        encoder.warn(
            f"The reward follows the rows' chat_template_kwargs and tools, and {type(trainer).__name__} does not. "
            "Use DenseGRPOTrainer, or move them to the trainer's settings."
        )
    return [{**row, POLICY_SETTINGS: settings} for row in rows]


def read_sample(encoder: Encoder, row: Row, completion: Text, locate: bool) -> tuple[Tokens, list[Span]]:
    """A completion's tokens for this model, and their places in its text if `locate` is set.

    The sampled `completion_ids` are kept if they spell the same text in this model's vocabulary. Otherwise the text is
    tokenised again.
    """
    text, truncated = answer(completion), row.get("completion_truncated")
    sampled = () if row.get("completion_ids") is None else tuple(int(token) for token in row["completion_ids"])
    slices = _turns(sampled, row.get("completion_mask"))
    turns = [_with_own_stop(encoder, row, sampled[turn], truncated and turn is slices[-1]) for turn in slices]
    said = replies(completion or "")
    if len(turns) != len(said) or not all(_spells(encoder, ids, reply) for ids, reply in zip(turns, said, strict=True)):
        return encoder.located_pair(row, completion, stop=not truncated)
    prompt = encoder.prompt(row, slices[-1].start + len(turns[-1]))
    tokens = Turns.of([Tokens(prompt + sampled[: turn.start], ids) for turn, ids in zip(slices, turns, strict=True)])
    return tokens, turn_spans(encoder, turns, completion) if locate and text else [(0, 0)] * len(tokens.completion)


def turn_spans(encoder: Encoder, turns: Sequence[Ids], completion: Text) -> list[Span]:
    """Where the tokens of each of the assistant's turns stand in the completion's `answer`."""
    said, spans, start = [answer([reply]) for reply in replies(completion)], [], 0
    if len(said) != len(turns):
        turns, said = [tuple(token for ids in turns for token in ids)], [answer(completion)]
    for ids, text in zip(turns, said, strict=True):
        spans += [(start + a, start + b) for a, b in encoder.spans(ids, text)]
        start += len(text) + 1
    return spans


def own_turns(ids: Sequence[int], mask: Sequence[int] | None) -> list[Ids]:
    return [tuple(ids[turn]) for turn in _turns(ids, mask)]


def _turns(ids: Sequence[int], mask: Sequence[int] | None) -> list[slice]:
    """The parts of a completion that the policy wrote, without the tool results between them."""
    runs = [list(run) for own, run in groupby(range(len(ids)), lambda i: mask is None or bool(mask[i])) if own]
    return [slice(run[0], run[-1] + 1) for run in runs]


def _with_own_stop(encoder: Encoder, row: Row, ids: Ids, truncated: bool | None) -> Ids:
    """The ids with this model's stop token, if the policy stopped with another special token."""
    ids = encoder.until_stop(ids)
    if truncated or not encoder.is_truncated(ids) or ids[-1] not in encoder.spelling.special:
        return ids
    body = next((ids[:end] for end in range(len(ids) - 1, 0, -1) if ids[end - 1] != ids[-1]), ())  # or padding
    return (*body, encoder.stop_for(row))


def _spells(encoder: Encoder, ids: Ids, reply: Row) -> bool:
    """Whether the ids decode to the reply in this vocabulary. TRL's trainers leave special tokens out of its text."""
    if max(ids) >= encoder.size or ids[: len(encoder.opening)] != encoder.opening:
        return False
    decoded, content = encoder.decode(ids, special=False), answer([dict(reply)])
    tagged = encoder.decode(ids)
    if content in (decoded, tagged) and (content or not reply.get("tool_calls")):
        return True
    # A trainer may have parsed the sample into fields. Their texts are in it, and the rest is markup.
    calls = [(call.get("function") or call)["name"] for call in reply.get("tool_calls") or ()]
    fields = [text for text in (reasoning_of(reply), content.strip(), *calls) if text]
    if not encoder.chat or not all(text in decoded or text in tagged for text in fields):
        return False
    tags = encoder.spelling.added.intersection(ids)
    if not fields:
        return not encoder.is_truncated(ids) and not encoder.decode([i for i in ids if i not in tags]).strip()
    marked_up = bool(tags - set(encoder.stop_ids))
    return marked_up or bool(calls or reasoning_of(reply)) or decoded.strip() == content.strip()
