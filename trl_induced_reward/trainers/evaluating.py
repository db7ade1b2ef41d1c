"""Generation and scoring for evaluation, shared between the processes of a run."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from accelerate import PartialState
from accelerate.utils import gather_object

from ..models.encoding import Ids
from ..models.language_model import LanguageModel
from ..models.sampling import Decoding, derive_seed, sample
from ..models.statistics import token_statistics
from .feed import Row

T = TypeVar("T")


def shared_out(count: int, work: Callable[[range], Sequence[T]]) -> list[T]:
    """Each process works on its share of `range(count)`, and all receive every result, in order."""
    if not PartialState._shared_state:
        return list(work(range(count)))
    rank, processes = PartialState().process_index, PartialState().num_processes
    own = range(rank * count // processes, (rank + 1) * count // processes)
    return gather_object(list(work(own)) if own else [])


def generate(model: LanguageModel, rows: Sequence[Row], decoding: Decoding, seed: int = 0) -> list[Ids]:
    def work(share: range) -> list[Ids]:
        prompts = [model.encoder.prompt(rows[i]["prompt"], rows[i], decoding.max_new_tokens) for i in share]
        return [drawn.ids for drawn in sample(model, prompts, decoding, [derive_seed(seed, i) for i in share])]

    return shared_out(len(rows), work)


def token_losses(model: LanguageModel, rows: Sequence[Row]) -> list[list[float]]:
    """The negative log-likelihood of each token of each row's completion."""

    def work(share: range) -> list[list[float]]:
        pairs = [model.encoder.pair(rows[i]["prompt"], rows[i]["completion"], rows[i]) for i in share]
        return [(-row.advantages).tolist() for row in token_statistics(model, pairs)]

    return shared_out(len(rows), work)
