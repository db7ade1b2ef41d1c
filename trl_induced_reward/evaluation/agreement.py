"""Whether a reward is a good judge: its agreement with people, and its ranking of spoiled completions."""

import random
from collections.abc import Sequence

import numpy as np
from scipy.stats import rankdata

from ..text import Text, plain, request
from .bootstrap import Interval, bootstrap


def accuracy(chosen: Sequence[float], rejected: Sequence[float]) -> Interval:
    """The percentage of pairs in which the chosen one scores higher. A tie counts half."""
    wins = 50 * (np.sign(np.subtract(chosen, rejected)) + 1)
    return bootstrap(lambda rows: wins[rows].mean(), len(wins))


def correlation(scores: Sequence[float], judgements: Sequence[float], ranks: bool = False) -> Interval:
    """Pearson's, or Spearman's if `ranks`. It is 0 where either side is constant."""
    pairs = np.array([rankdata(side) if ranks else side for side in (scores, judgements)], dtype=float)

    def pearson(rows: np.ndarray) -> float:
        return np.corrcoef(pairs[:, rows])[0, 1] if np.ptp(pairs[:, rows], axis=1).all() else 0.0

    return bootstrap(pearson, len(scores))


def spoiled(prompts: Sequence[Text], completions: Sequence[Text]) -> dict[str, list[str]]:
    """Versions of the completions that a reward should rank below them."""
    generator = random.Random(0)
    pieces = [plain(completion).split() for completion in completions]
    return {
        "empty": [""] * len(pieces),
        "copied prompt": [request(prompt) for prompt in prompts],
        "shuffled": [" ".join(generator.sample(row, len(row))) for row in pieces],
        "looping": [" ".join(row[:4] * max(len(row) // 4, 6)) for row in pieces],
    }
