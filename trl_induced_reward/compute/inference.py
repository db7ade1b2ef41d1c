"""Generation and scoring for evaluation, shared between the processes of a run."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import TypeVar

from accelerate import PartialState
from accelerate.utils import gather_object

from ..models.interface import LocalOrServedModel
from ..protocols import Decoding, Ids, Row
from .sampling import derive_seed

T = TypeVar("T")


def own_share(count: int, at_once: int | None = None) -> list[slice]:
    """Return this process's share of `count` rows, in slices of at most `at_once` rows."""
    rows, at_once = list(range(count)), at_once or max(count, 1)
    with PartialState().split_between_processes(rows) if PartialState._shared_state else nullcontext(rows) as own:
        return [slice(start, min(start + at_once, own[-1] + 1)) for start in own[::at_once]]


def map_over_ranks(count: int, work: Callable[[slice], Sequence[T]], at_once: int | None = None) -> list[T]:
    """Each process works on its share of `count` rows, and all receive every result, in order."""
    results = on_every_process(lambda: [result for part in own_share(count, at_once) for result in work(part)])
    return gather_object(results) if PartialState._shared_state else results


def on_every_process(work: Callable[[], T]) -> T:
    """Run `work`. If it fails on one process, raise on all of them, so that none waits for ever."""
    try:
        result, failure = work(), None
    except Exception as error:
        failure = error
    told = [failure and (isinstance(failure, ConnectionError), str(failure))]
    others = [fault for fault in (gather_object(told) if PartialState._shared_state else told) if fault]
    if failure:
        raise failure
    for lost, message in others:
        raise (ConnectionError if lost else RuntimeError)(message)
    return result


def generate(
    model: LocalOrServedModel, rows: Sequence[Row], decoding: Decoding, at_once: int | None = None, seed: int = 0
) -> list[Ids]:
    def work(part: slice) -> list[Ids]:
        prompts = [model.encoder.prompt(row, decoding.max_new_tokens) for row in rows[part]]
        seeds = [derive_seed(seed, place) for place in range(len(rows))[part]]
        return [drawn.ids for drawn in model.sample(prompts, decoding, seeds)]

    return map_over_ranks(len(rows), work, at_once)


def token_losses(model: LocalOrServedModel, rows: Sequence[Row], at_once: int | None = None) -> list[list[float]]:
    """The negative log-likelihood of each token of each row's completion."""

    def work(part: slice) -> list[list[float]]:
        pairs = [model.encoder.pair(row, row["completion"]) for row in rows[part]]
        return [(-row.advantages).tolist() for row in model.statistics(pairs)]

    return map_over_ranks(len(rows), work, at_once)
