"""Generation and scoring for evaluation, shared between the processes of a run."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from accelerate import PartialState
from accelerate.utils import gather_object

from ..models.served import ServedModel
from ..protocols import Decoding, Ids, Row
from .language_model import LanguageModel
from .sampling import derive_seed, sample
from .statistics import token_statistics

T = TypeVar("T")


def own_share(count: int, at_once: int | None = None) -> list[slice]:
    """This process's share of `count` rows, in parts of at most `at_once`."""
    rank, size = (PartialState().process_index, PartialState().num_processes) if PartialState._shared_state else (0, 1)
    stop, at_once = (rank + 1) * count // size, at_once or max(count, 1)
    return [slice(start, min(start + at_once, stop)) for start in range(rank * count // size, stop, at_once)]


def map_over_ranks(count: int, work: Callable[[slice], Sequence[T]], at_once: int | None = None) -> list[T]:
    """Each process works on its share of `count` rows, and all receive every result, in order."""
    results = on_every_process(lambda: [result for part in own_share(count, at_once) for result in work(part)])
    return gather_object(results) if PartialState._shared_state else results


def on_every_process(work: Callable[[], T]) -> T:
    """If `work` fails on one process it fails on all, so that none is left waiting for another."""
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
    model: LanguageModel, rows: Sequence[Row], decoding: Decoding, at_once: int | None = None, seed: int = 0
) -> list[Ids]:
    def work(part: slice) -> list[Ids]:
        prompts = [model.encoder.prompt(row, decoding.max_new_tokens) for row in rows[part]]
        seeds = [derive_seed(seed, place) for place in range(len(rows))[part]]
        draw = model.sample if isinstance(model, ServedModel) else partial(sample, model)
        return [drawn.ids for drawn in draw(prompts, decoding, seeds)]

    return map_over_ranks(len(rows), work, at_once)


def token_losses(model: LanguageModel, rows: Sequence[Row], at_once: int | None = None) -> list[list[float]]:
    """The negative log-likelihood of each token of each row's completion."""

    def work(part: slice) -> list[list[float]]:
        pairs = [model.encoder.pair(row, row["completion"]) for row in rows[part]]
        return [(-row.advantages).tolist() for row in token_statistics(model, pairs)]

    return map_over_ranks(len(rows), work, at_once)
