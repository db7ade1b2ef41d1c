"""Aligns a sample's policy tokens with a teacher's tokens, to find what the teacher predicts at each policy state."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from ...protocols import Ids, Rollout, Span
from ...text.encoding import Encoder
from ...text.spelling import PART_OF_A_CHARACTER
from .bridge import Bridge, pieces_of

MAX_LOG_RATIO = 10.0  # between the teacher's and the behavior policy's probability of a sampled token
_LOOKBACK = 3  # how many of the teacher's last tokens one longer token might replace


class Path(NamedTuple):
    """A way in which the teacher could have written the text so far."""

    state: int  # the teacher's last state on this path
    written: str  # the text so far of the token that starts at that state. It is empty at a token boundary
    log_prob: float  # of reaching that state
    may_end: bool = False  # whether a token that ends here counts too, though nothing is known of what follows it


class State(NamedTuple):
    drawn: int
    log_prob: float  # the sampled token's share of its chunk's log-probability
    corrected: bool  # whether that share replaces the probability that the bridge gives the token
    first: bool
    paths: list[Path]
    splits: list[Path]  # the teacher's states inside the sampled token, each with the token's text so far


class Aligner:
    def __init__(self, teacher: Encoder, policy: Encoder) -> None:
        self._teacher, self._policy = teacher, policy
        self._pieces, self._own_pieces = sides = pieces_of(teacher), pieces_of(policy)
        self.bridge = self.first_bridge = Bridge(*sides)
        if teacher.is_encoder_decoder or policy.is_encoder_decoder:  # a decoder's first space is no part of its text
            self.first_bridge = Bridge(*([piece.removeprefix(" ") for piece in side] for side in sides))

    def states(self, rollout: Rollout, ids: Ids, log_probs: Sequence[float], offset: int) -> list[State]:
        """Return a state for each policy token. `ids` are the teacher's tokens, and its states count from `offset`."""
        drawn, behavior, skipped = rollout.tokens.completion, rollout.log_probs.tolist(), len(self._teacher.opening)
        ours = _spans(self._policy, drawn, rollout.text, self._own_pieces)
        ids, log_probs, offset = ids[skipped:], log_probs[skipped:], offset + skipped
        theirs = _spans(self._teacher, ids, rollout.text, self._pieces)
        reached, opening = [0.0, *accumulate(log_probs)], len(self._policy.opening)

        states, j = [], 0
        for own, other in aligned_chunks(ours, theirs[: len(ids) - rollout.truncated]):
            corrected = self._needs_correction(
                drawn[own.start : own.stop], ids[other.start : other.stop], not own.start
            )
            surprise = sum(1e-3 - behavior[i] for i in own)
            for i in own:
                share = (reached[other.stop] - reached[other.start]) * (1e-3 - behavior[i]) / surprise
                share = min(max(share, behavior[i] - MAX_LOG_RATIO), behavior[i] + MAX_LOG_RATIO)
                place = ours[i][0]
                while j + 1 < len(ids) and theirs[j][1] <= place and theirs[j][0] < place:
                    j += 1
                silent = i < opening or (i > 0 and ours[i - 1][1] > place)  # or inside a character
                paths = [] if silent else self._paths(ids, j, theirs[j], place, reached, offset)
                divides = corrected and len(own) == 1 and not silent
                splits = self._splits(ids, other, offset, i == opening) if divides else []
                states.append(State(drawn[i], share, corrected and i >= opening, i == opening, paths, splits))
        return states

    def _paths(self, ids: Ids, j: int, span: Span, place: int, reached: Sequence[float], offset: int) -> list[Path]:
        """Return the teacher's paths to `place`. Its token `j`, at `span`, is the first that is not complete there."""
        inside = span[0] < place < span[1]
        written = self._pieces[ids[j]][: place - span[1]] if inside else ""
        rests = self.bridge.rests
        paths = [Path(offset + j, written, reached[j], inside)] if not written or written in rests else []
        for earlier in range(j - 1, max(j - _LOOKBACK, 0) - 1, -1):
            if (written := self._pieces[ids[earlier]] + written) in rests:
                paths.append(Path(offset + earlier, written, reached[earlier]))
        return paths

    def _splits(self, ids: Ids, chunk: range, offset: int, first: bool) -> list[Path]:
        space = " " * (first and self.first_bridge is not self.bridge)
        written = accumulate(self._pieces[ids[k]] for k in chunk)
        return [Path(offset + k, text.removeprefix(space), 0.0) for k, text in zip(chunk[1:], written, strict=False)]

    def _needs_correction(self, drawn: Ids, read: Ids, first: bool) -> bool:
        """Whether the bridge misses this chunk's probability. False if the teacher's tokenizer changed the text."""
        if len(drawn) == len(read) == 1:  # the usual case, in which the bridge already has the token
            return False
        own, other = self._policy.spelling.piece(*drawn), self._teacher.spelling.piece(*read)
        if not read or (own.lstrip(" ") != other.lstrip(" ") if first else own != other):
            return False
        steps = [self._own_pieces[token] if token < len(self._own_pieces) else "" for token in drawn]
        whole = PART_OF_A_CHARACTER not in "".join(steps)
        return len(read) > 1 or not whole or (len(drawn) > 1 and self.bridge.split(self._pieces[read[0]]) != steps)


def aligned_chunks(ours: Sequence[Span], theirs: Sequence[Span]) -> Iterator[tuple[range, range]]:
    """Yield the shortest runs of tokens that end at the same place. The last run may be empty on one side."""
    i = j = begun_i = begun_j = 0
    while i < len(ours) and j < len(theirs):
        our_end, their_end = ours[i][1], theirs[j][1]
        we_wait, they_wait = _is_open(ours, i), _is_open(theirs, j)
        if our_end == their_end and not (we_wait or they_wait):
            yield range(begun_i, i + 1), range(begun_j, j + 1)
            i, j = begun_i, begun_j = i + 1, j + 1
        elif our_end < their_end or (our_end == their_end and we_wait):
            i += 1
        else:
            j += 1
    if begun_i < len(ours) or begun_j < len(theirs):
        yield range(begun_i, len(ours)), range(begun_j, len(theirs))


def _is_open(spans: Sequence[Span], index: int) -> bool:
    """Whether a token spells nothing, or shares a character with the next."""
    start, end = spans[index]
    return index + 1 < len(spans) and (start == end or spans[index + 1][0] < end)


def _spans(encoder: Encoder, ids: Ids, text: str, pieces: Sequence[str]) -> list[Span]:
    """Return the tokens' spans, cut so that none covers text that the tokenizer dropped."""
    spans = zip(ids, encoder.spans(ids, text), strict=True)
    return [(a, min(b, a + len(pieces[token])) if token < len(pieces) else b) for token, (a, b) in spans]
