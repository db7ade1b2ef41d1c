"""A teacher's next-token distribution in the vocabulary of a student with another tokenizer.

Both vocabularies are sorted into *groups*, each named after a student's token. A teacher's token belongs to the group
of the longest student's token that it begins with, so a token that both have is its own group. A student's token
belongs to the longest group that it begins with. The teacher gives each group's probability, and the student's own
distribution divides it within the group.

A group whose name the teacher lacks is in the *family* of the longest shared token that it begins with, because the
teacher spells it through that one: T5 writes " a" as a space and a letter.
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

# Groups without a name: characters that take several tokens, tokens that the other side cannot write, and no text.
_BYTES, _TEACHER_ALONE, _STUDENT_ALONE, ENDS_HERE = range(4)


def pieces_of(encoder: Encoder) -> list[str]:
    """Each token's text. Whatever ends a reply is one piece."""
    spelling, chat = encoder.spelling, encoder.chat
    pieces = [_SPECIAL * (token in spelling.special) + spelling.piece(token) for token in range(encoder.size)]
    for token in (*encoder.stop_ids, *(chat.tags(chat.closing)[:1] if chat else ())):
        if token < len(pieces):
            pieces[token] = _STOP
    return pieces


class Bridge:
    """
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
        """A teacher's token as the student's longest ones, as far as the student can spell it."""
        steps = []
        while step := _longest(piece, self._student):
            steps.append(step)
            piece = piece[len(step) :]
        return steps

    def members(self, start: str, like: int) -> tuple[Tensor, Tensor]:
        """The student's tokens of one's family that begin with `start`, and the group of what follows that in each."""
        key = start, int(self._roots[self.student_groups[like]])
        if key not in self._members:
            later = self._sorted[bisect_left(self._sorted, (start, 0)) : bisect_left(self._sorted, (start + _LAST, 0))]
            tokens = torch.tensor([token for _, token in later], dtype=torch.long)
            rests = torch.tensor([self._group_of(piece[len(start) :]) for piece, _ in later], dtype=torch.long)
            alike = self._roots[self.student_groups[tokens]] == key[1]
            self._members[key] = tokens[alike], rests[alike]
        return self._members[key]

    def within_families(self, wanted: Tensor, own: Tensor) -> Tensor:
        """The teacher's `[states, groups]`, each shared token's mass divided over its family as the student's is."""
        roots = to_device(self._roots, own.device)
        is_root = roots == torch.arange(len(roots), device=own.device)
        shares = own / torch.zeros_like(own).index_add_(-1, roots, own)[:, roots]
        return wanted * ~is_root + wanted[:, roots] * shares

    def of_teacher(self, probs: Tensor) -> Tensor:
        """`[states, groups]` from `[states, vocabulary]`."""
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
    """A head may have more or fewer rows than its tokenizer has tokens."""
    return to_device(torch.nn.functional.pad(groups, (0, probs.shape[-1] - len(groups)), value=padding), probs.device)
