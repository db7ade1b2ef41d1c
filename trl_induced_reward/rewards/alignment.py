"""Credit carried from one tokenisation of a text to another, through the characters."""

from bisect import bisect_left
from collections.abc import Sequence

from ..text import Span


def align(credits: Sequence[float], spans: Sequence[Span], targets: Sequence[Span]) -> list[float]:
    """Credit for each target token, with the same total.

    A piece's credit is spread evenly over its characters, and a character's over the tokens that cover it. A character
    that no token covers, such as a space, belongs to the next token. What lies past the end goes to the last token.
    """
    covering: dict[int, list[int]] = {}
    for token, (start, end) in enumerate(targets):
        for place in range(start, end):
            covering.setdefault(place, []).append(token)
    covered = sorted(covering)

    aligned = [0.0] * len(targets)
    for value, (start, end) in zip(credits, spans, strict=True):
        places = range(start, max(end, start + 1))
        for place in places:
            following = bisect_left(covered, place)
            tokens = covering[covered[following]] if following < len(covered) else [len(targets) - 1]
            for token in tokens:
                aligned[token] += value / len(places) / len(tokens)
    return aligned
