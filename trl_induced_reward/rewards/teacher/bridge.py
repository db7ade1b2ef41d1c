"""Carries a teacher's next-token distribution into the vocabulary of a student with another tokenizer.

Both vocabularies are sorted into groups, and each group is named after a student token. A teacher token belongs to the
group of the longest student token that it begins with, so a token in both vocabularies is its own group. A student
token belongs to the longest group that it begins with. The teacher gives each group's probability, and the student's
own distribution divides that probability within the group.

The teacher may lack a group's name, and spell it with several tokens: T5 writes " a" as a space and a letter. Such a
group belongs to the family of the longest shared token that it begins with.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from ...devices import to_device
from ...text.encoding import Encoder
from ...text.spelling import PART_OF_A_CHARACTER

# A special token's piece has this before its name, so that it matches only itself.
_SPECIAL = "\0"
_STOP = _SPECIAL * 2
_LAST = chr(0x10FFFF)

# The groups without a name hold parts of characters, tokens that only the teacher has, tokens that only the student
# has, and the empty text.
_BYTES, _TEACHER_ALONE, _STUDENT_ALONE, ENDS_HERE = range(4)


def pieces_of(encoder: Encoder) -> list[str]:
    """Return each token's text. All tokens that end a reply get the same text."""
    spelling, chat = encoder.spelling, encoder.chat
    pieces = [_SPECIAL * (token in spelling.special) + spelling.piece(token) for token in range(encoder.size)]
    for token in (*encoder.stop_ids, *(chat.tags(chat.closing)[:1] if chat else ())):
        if token < len(pieces):
            pieces[token] = _STOP
    return pieces


class Bridge:
    """The groups of two vocabularies, which are given as the text of each token.

    Attributes:
        rests: For each text at which the student can pause inside a teacher's token, those tokens, and the group with
            which the student would go on.
    """

    def __init__(self, teacher: Sequence[str], student: Sequence[str]) -> None:
        self._student = {piece: token for token, piece in enumerate(student) if PART_OF_A_CHARACTER not in piece}
        self.teacher_tokens = {piece: token for token, piece in enumerate(teacher)}
        self._groups: dict[str, int] = {}
        self.rests: dict[str, list[tuple[int, int]]] = defaultdict(list)
        firsts = []
        for token, piece in enumerate(teacher):
            steps = self.split(piece)
            firsts.append(self._group(steps[0]) if steps else _nameless(piece, _TEACHER_ALONE))
            for count, step in enumerate(steps[1:], 1):
                self.rests["".join(steps[:count])].append((token, self._group(step)))
        self.teacher_groups = torch.tensor(firsts)
        self.student_groups = torch.tensor([self._group_of(piece) for piece in student])
        shared = self._groups.keys() & self.teacher_tokens.keys()
        roots = [self._groups[_longest(piece, shared) or piece] for piece in self._groups]
        self._roots = torch.tensor([*range(ENDS_HERE + 1), *roots])
        self._sorted = sorted((piece, token) for token, piece in enumerate(student))
        self._members: dict[tuple[str, int], tuple[Tensor, Tensor]] = {}

    def split(self, piece: str) -> list[str]:
        """Split a teacher token into the longest student tokens, as far as the student can spell it."""
        steps = []
        while step := _longest(piece, self._student):
            steps.append(step)
            piece = piece[len(step) :]
        return steps

    def members(self, start: str, like: int) -> tuple[Tensor, Tensor]:
        """Return the student tokens in `like`'s family that begin with `start`, and each remainder's group."""
        key = start, int(self._roots[self.student_groups[like]])
        if key not in self._members:
            later = self._sorted[bisect_left(self._sorted, (start, 0)) : bisect_left(self._sorted, (start + _LAST, 0))]
            tokens = torch.tensor([token for _, token in later], dtype=torch.long)
            rests = torch.tensor([self._group_of(piece[len(start) :]) for piece, _ in later], dtype=torch.long)
            alike = self._roots[self.student_groups[tokens]] == key[1]
            self._members[key] = tokens[alike], rests[alike]
        return self._members[key]

    def within_families(self, wanted: Tensor, own: Tensor) -> Tensor:
        """Divide each shared token's probability in `wanted` over its family, in the proportions of `own`."""
        roots = to_device(self._roots, own.device)
        is_root = roots == torch.arange(len(roots), device=own.device)
        shares = own / torch.zeros_like(own).index_add_(-1, roots, own)[:, roots]
        return wanted * ~is_root + wanted[:, roots] * shares

    def of_teacher(self, probs: Tensor) -> Tensor:
        """Sum the teacher's `[states, vocabulary]` probabilities into `[states, groups]`."""
        return self._summed(probs, _fitted(self.teacher_groups, probs, _TEACHER_ALONE))

    def of_student(self, probs: Tensor) -> Tensor:
        return self._summed(probs, self.groups_of(probs))

    def groups_of(self, probs: Tensor) -> Tensor:
        """The group of each of the student's columns."""
        return _fitted(self.student_groups, probs, _STUDENT_ALONE)

    def _summed(self, probs: Tensor, groups: Tensor) -> Tensor:
        return probs.new_zeros(len(probs), ENDS_HERE + 1 + len(self._groups)).scatter_add_(
            -1, groups.expand_as(probs), probs
        )

    def _group_of(self, piece: str) -> int:
        return self._groups.get(_longest(piece, self._groups), _nameless(piece, _STUDENT_ALONE)) if piece else ENDS_HERE

    def _group(self, piece: str) -> int:
        return self._groups.setdefault(piece, ENDS_HERE + 1 + len(self._groups))


def _longest(piece: str, among: Collection[str]) -> str:
    shortest = len(piece) if piece.startswith(_SPECIAL) else 1
    return next((piece[:end] for end in range(len(piece), shortest - 1, -1) if piece[:end] in among), "")


def _nameless(piece: str, otherwise: int) -> int:
    return otherwise if piece[:1].isascii() else _BYTES


def _fitted(groups: Tensor, probs: Tensor, padding: int) -> Tensor:
    """Pad or cut `groups` to the width of `probs`. A head may have more or fewer rows than there are tokens."""
    return to_device(torch.nn.functional.pad(groups, (0, probs.shape[-1] - len(groups)), value=padding), probs.device)
