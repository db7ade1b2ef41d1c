"""95% intervals from resampling the rows."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

from .metrics import Texts, tally

RESAMPLES = 1000
_RESAMPLES_AT_ONCE = 100  # this bounds the memory


class Interval(NamedTuple):
    """An estimate, with the ends of its 95% interval."""

    value: float
    low: float
    high: float


def bootstrap(statistic: Callable[[np.ndarray], float], rows: int) -> Interval:
    """`statistic` maps the indices of some rows to a number."""
    value = float(statistic(np.arange(rows)))
    if rows == 1:  # scipy refuses to resample one row
        return Interval(value, value, value)
    options = {"n_resamples": RESAMPLES, "batch": _RESAMPLES_AT_ONCE, "method": "percentile", "rng": 0}
    return Interval(value, *map(float, stats.bootstrap([np.arange(rows)], statistic, **options).confidence_interval))


def paired_bootstrap(
    metric: str, runs: Sequence[Texts], baselines: Sequence[Texts], references: Texts, sources: Texts
) -> Interval:
    """The mean score of `runs` minus that of `baselines`, with its 95% interval over the same resampled rows.

    Args:
        metric: A name that `generation_metrics` takes, other than the distinct n-grams.
        runs: The predictions of each seed of a method.
        baselines: The predictions of each seed of the method to compare it with.
        references: One for each row.
        sources: The prompts.

    The interval covers the choice of rows, not the choice of seeds.
    """
    sides = [[tally(metric, predictions, references, sources) for predictions in side] for side in (runs, baselines)]

    def difference(rows: np.ndarray) -> float:
        times = np.bincount(rows, minlength=len(references))
        ours, theirs = (np.mean([counted.score(times @ counted.counts) for counted in side]) for side in sides)
        return float(ours - theirs)

    return bootstrap(difference, len(references))
