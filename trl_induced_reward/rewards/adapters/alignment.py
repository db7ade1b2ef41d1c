"""Moves per-token rewards from one tokenisation of a text to another, by way of the text's characters."""

from collections.abc import Sequence

import numpy as np

from ...protocols import Span


def align(credits: Sequence[float], spans: Sequence[Span], targets: Sequence[Span]) -> list[float]:
    """The reward of each target token, with the same total.

    Each reward is spread evenly over the characters of its span. Each character's share goes to the tokens that cover
    it. A character that no token covers, such as a space, belongs to the next token, or to the last if there is none.
    """
    pieces, positions, widths = _characters([(start, max(end, start + 1)) for start, end in spans])
    tokens, covered, _ = _characters(targets)
    known, owners, counts = np.unique(covered, return_inverse=True, return_counts=True)
    shares = (np.asarray(credits, float) / widths)[pieces]
    received = np.bincount(np.searchsorted(known, positions), shares, len(known) + 1)
    aligned = np.bincount(tokens, (received[:-1] / counts)[owners], len(targets)).astype(float)
    aligned[-1] += received[-1]
    return aligned.tolist()


def _characters(spans: Sequence[Span]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The span's number and the position of every character in the spans, and each span's width."""
    starts, ends = np.asarray(spans, int).reshape(-1, 2).T
    widths = np.maximum(ends - starts, 0)
    numbers = np.repeat(np.arange(len(widths)), widths)
    return numbers, (starts - widths.cumsum() + widths)[numbers] + np.arange(len(numbers)), widths
