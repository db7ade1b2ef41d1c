"""Calls reward functions as TRL's trainers do: with the same keywords, awaiting async ones, and checking results."""

import asyncio
import copy
import inspect
import math
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from functools import cache
from typing import Any

from ...models.server import ServerError
from ...protocols import Rollout, Row, Span, Tokens
from ...text.encoding import Encoder
from ...text.messages import as_messages, naming_row
from .samples import turn_spans

_LARGEST = 3e38


def reference_columns(rows: Sequence[Row]) -> dict[str, list[Any]]:
    """The data set's `completion` column, which TRL drops. Its name is `reference`, unless a column has that name."""
    name = "completion" if "reference" in rows[0] else "reference"
    return {name: [row.get("completion") for row in rows]} if "completion" in rows[0] else {}


def keywords(rollouts: Sequence[Rollout]) -> dict[str, Any]:
    """The keywords that TRL's trainers pass to a reward function, with `reference` and `completion_truncated`."""
    rows = [rollout.row for rollout in rollouts]
    arguments = {
        **{key: [row.get(key) for row in rows] for key in rows[0] if key not in ("prompt", "completion")},
        **reference_columns(rows),
        "prompts": [row["prompt"] for row in rows],
        "completions": [
            r.text if isinstance(r.row["prompt"], str) else as_messages(r.text, "assistant") for r in rollouts
        ],
        "completion_ids": [list(rollout.tokens.completion) for rollout in rollouts],
        "completion_truncated": [rollout.truncated for rollout in rollouts],
    }
    if episodes := [rollout.episode for rollout in rollouts if rollout.episode]:
        arguments["completions"] = [copy.deepcopy(episode.messages) for episode in episodes]
        ids, masks = zip(*(_with_results(rollout.tokens) for rollout in rollouts), strict=True)
        arguments |= {"completion_ids": list(ids), "completion_mask": list(masks)}
        if episodes[0].environment is not None:
            arguments["environments"] = [episode.environment for episode in episodes]
    return arguments


def _with_results(tokens: Tokens) -> tuple[list[int], list[int]]:
    """An episode's ids with the tools' results, as in TRL, and a mask that is 1 where the policy wrote the token."""
    mask: list[int] = []
    for prompt, reply in tokens.turns:
        mask += [0] * (len(prompt) - len(tokens.prompt) - len(mask)) + [1] * len(reply)
    return list((prompt + reply)[len(tokens.prompt) :]), mask


def token_spans(encoder: Encoder, rollout: Rollout) -> list[Span]:
    """Where each sampled token stands in the text that a dense reward's spans refer to."""
    if rollout.episode is None:
        return encoder.spans(rollout.tokens.completion, rollout.text)
    return turn_spans(encoder, [turn.completion for turn in rollout.tokens.turns], rollout.episode.messages)


def call(name: str, function: Callable[..., Any], calls: Sequence[dict[str, Any]]) -> list[Any]:
    """Call the function with each set of keywords, and join the results. The calls of an async function overlap."""
    try:
        started = [_start(function(**arguments)) for arguments in calls]
        results = [list(result.result() if isinstance(result, Future) else result) for result in started]
    except ServerError:
        raise
    except Exception as error:
        raise RuntimeError(f"The reward {name!r} failed with {type(error).__name__}: {error}") from error
    for rows, arguments in zip(results, calls, strict=True):
        if len(rows) != (asked := len(arguments["prompts"])):
            raise ValueError(f"The reward {name!r} returned {len(rows)} rows for {asked} completions.")
    return [row for rows in results for row in rows]


def call_dense(name: str, reward: Any, calls: Sequence[dict[str, Any]]) -> list[Any]:
    """A `TokenCredit` for each row, or None for one that the reward does not judge."""
    rows, prompts = call(name, reward.score, calls), [prompt for arguments in calls for prompt in arguments["prompts"]]
    for index, row in enumerate(rows):
        if row is None:
            continue
        with naming_row(index, prompts):
            if not hasattr(row, "credits") or len(row.credits) != len(row.spans):
                raise ValueError(f"The reward {name!r} must return TokenCredit rows with a span for each credit.")
            require_finite(name, row.credits)
    return rows


def require_finite(name: str, values: Iterable[float]) -> None:
    for value in values:
        if not math.isfinite(value):
            raise ValueError(f"The reward {name!r} returned NaN or infinity. For a row without a reward, return None.")
        if abs(value) > _LARGEST:
            raise ValueError(
                f"The reward {name!r} returned {value:.3g}, which is too large for float32. Scale it down."
            )


def _start(result: Any) -> Any:
    return asyncio.run_coroutine_threadsafe(result, event_loop(os.getpid())) if inspect.iscoroutine(result) else result


@cache
def event_loop(process: int) -> asyncio.AbstractEventLoop:
    """The process's one event loop, since async clients bind to a loop. It has its own thread, so notebooks work."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="async-rewards", daemon=True).start()
    return loop
