"""Places of tokens in a text, for ids that came from sampling and so have no offsets."""

from collections.abc import Callable, Sequence
from difflib import SequenceMatcher
from os.path import commonprefix

from ..text import Span


def decoded_spans(ids: Sequence[int], decode: Callable[[Sequence[int]], str]) -> tuple[str, list[Span]]:
    """The decoded text and each token's span in it. Tokens that hold bytes of one character all cover it."""
    text = decode(ids)
    spans, start = [], 0
    for count in range(1, len(ids) + 1):
        prefix = decode(ids[:count])
        whole = len(prefix) if text.startswith(prefix) else len(commonprefix([prefix, text]))
        end = max(whole, start)
        mid_character = whole < len(prefix) and prefix.endswith("\ufffd")
        spans.append((start, min(end + mid_character, len(text))))
        start = end
    return text, spans


def moved_spans(spans: list[Span], source: str, target: str) -> list[Span]:
    """Spans in `source` as spans in `target`, a text that differs from it by normalisation."""
    places = [0] * len(source) + [len(target)]
    for _, start, end, new_start, new_end in SequenceMatcher(None, source, target, autojunk=False).get_opcodes():
        for place in range(start, end):
            places[place] = new_start + (place - start) * (new_end - new_start) // (end - start)
    return [(places[start], places[end]) for start, end in spans]
