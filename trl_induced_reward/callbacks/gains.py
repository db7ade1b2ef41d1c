"""The arithmetic that the proportional-integral controllers share."""

from ..protocols import Chunk


def bound(value: float, low: float, high: float) -> float:
    return max(low, min(value, high))


def in_advantages(logits: float, chunk: Chunk) -> float:
    """The advantage that moves the policy by so many logits. Without an entropy bonus any would, so it has a floor."""
    return logits * max(chunk.entropy_coef, 0.25)
