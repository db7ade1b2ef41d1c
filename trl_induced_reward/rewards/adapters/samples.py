"""A trainer's sample as a reward model reads it: after the prompt that the policy read, and in the sampled ids."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from ...protocols import Ids, Row, Span, Text, Tokens, Turns
from ...text.chat import reasoning_of
from ...text.chat_settings import POLICY_SETTINGS, ChatSettings, chat_settings
from ...text.encoding import Encoder
from ...text.messages import answer, replies


def trainer_settings(trainer: Any) -> ChatSettings:
    """How one of TRL's online trainers renders prompts. It opens a new turn whatever the last message is."""
    settings = chat_settings(trainer.chat_template_kwargs, getattr(trainer, "tools", None))
    if stand_in := getattr(trainer, "chat_template", None):
        settings["chat_template"] = {str(trainer.processing_class.chat_template): stand_in}
    return {**settings, "add_generation_prompt": True}


def with_policy_settings(rows: list[Row], columns: Mapping[str, Any], encoder: Encoder) -> list[Row]:
    """TRL's trainers pass no chat settings. `log_metric` is a bound method, so it gives the trainer that has them."""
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
    """The row's `completion_ids` if they spell the completion in this vocabulary too, or else its text's tokens."""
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
    """The stretches that the policy wrote itself, between tools' results."""
    runs = [list(run) for own, run in groupby(range(len(ids)), lambda i: mask is None or bool(mask[i])) if own]
    return [slice(run[0], run[-1] + 1) for run in runs]


def _with_own_stop(encoder: Encoder, row: Row, ids: Ids, truncated: bool | None) -> Ids:
    """A policy that stops with another special token than this model does has stopped all the same."""
    ids = encoder.until_stop(ids)
    if truncated or not encoder.is_truncated(ids) or ids[-1] not in encoder.spelling.special:
        return ids
    body = next((ids[:end] for end in range(len(ids) - 1, 0, -1) if ids[end - 1] != ids[-1]), ())  # or padded with it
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
