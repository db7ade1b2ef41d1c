"""TRL's contract with reward functions: the keywords, async functions, and what a reward may return."""

import asyncio
import inspect
import math
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from functools import cache
from typing import Any

from ...models.server import ServerError
from ...protocols import Rollout, Row
from ...text.messages import as_messages, naming_row

_LARGEST = 3e38


def reference_columns(rows: Sequence[Row]) -> dict[str, list[Any]]:
    """TRL drops a data set's `completion`. We pass it as `reference`, or by its own name if that one is taken."""
    name = "completion" if "reference" in rows[0] else "reference"
    return {name: [row.get("completion") for row in rows]} if "completion" in rows[0] else {}


def keywords(rollouts: Sequence[Rollout]) -> dict[str, Any]:
    """The rollouts as TRL's trainers pass them, and two keywords of ours."""
    rows = [rollout.row for rollout in rollouts]
    return {
        **{key: [row.get(key) for row in rows] for key in rows[0] if key not in ("prompt", "completion")},
        **reference_columns(rows),
        "prompts": [row["prompt"] for row in rows],
        "completions": [
            r.text if isinstance(r.row["prompt"], str) else as_messages(r.text, "assistant") for r in rollouts
        ],
        "completion_ids": [list(rollout.tokens.completion) for rollout in rollouts],
        "completion_truncated": [rollout.truncated for rollout in rollouts],
    }


def call(name: str, function: Callable[..., Any], calls: Sequence[dict[str, Any]]) -> list[Any]:
    """The rows that `function` returns for all the calls, which run side by side if it is async."""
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
    return asyncio.run_coroutine_threadsafe(result, _event_loop(os.getpid())) if inspect.iscoroutine(result) else result


@cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    """One loop for the process, since async clients bind to a loop. It has its own thread, as notebooks need."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="async-rewards", daemon=True).start()
    return loop
