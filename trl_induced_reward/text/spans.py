"""Moves character spans from one text to a nearly identical one, in linear time."""

from ..protocols import Span

_MATCH, _REACH = 3, 32  # characters that must agree again after a difference, and how far to look for them


def moved_spans(spans: list[Span], source: str, target: str) -> list[Span]:
    """Move spans from `source` to `target`. The target is a part of the source, or a normalised form of it."""
    if source == target:
        return spans
    if (start := source.rfind(target.strip())) >= 0:
        shift = start - (len(target) - len(target.lstrip()))
        return [(min(max(a - shift, 0), len(target)), min(max(b - shift, 0), len(target))) for a, b in spans]
    places: list[int] = []
    ours, theirs, i, j = _folded(source), _folded(target), 0, 0
    while i < len(ours):
        if ours[i] == theirs[j : j + 1]:
            places.append(j)
            i, j = i + 1, j + 1
            continue
        skipped, added = _difference(ours[i : i + _REACH], theirs[j : j + _REACH])
        places += [j + k * added // skipped for k in range(skipped)]
        i, j = i + skipped, j + added
    places.append(len(target))
    return [(places[start], places[end]) for start, end in spans]


def _folded(text: str) -> str:
    return lowered if len(lowered := text.lower()) == len(text) else text


def _difference(ours: str, theirs: str) -> tuple[int, int]:
    """The fewest characters to skip in each text before the two agree again."""
    best, cost = (1, min(len(theirs), 1)), 2 * _REACH
    for skipped in range(len(ours)):
        if skipped >= cost:
            break
        if 0 <= (added := theirs.find(ours[skipped : skipped + _MATCH])) < cost - skipped:
            best, cost = (skipped, added), skipped + added
    return best
