"""The guard for a trainer whose policy cannot decode on the side: it reads the samples that train it."""

import logging
from collections.abc import Sequence

from accelerate.utils import gather_object

from ..protocols import Probe, Text
from ..text.messages import answer, request
from .guard import CollapseGuard

logger = logging.getLogger(__name__)

_PROMPTS_COMPARED = 48


class SampleGuard:
    def __init__(self) -> None:
        self.guard = CollapseGuard("Lower learning_rate or raise beta, or add a reward against it", reads_samples=True)
        self._waiting: list[tuple[str, str]] = []

    def read(self, step: int, prompts: Sequence[Text], completions: Sequence[Text], group: int, log: bool) -> None:
        """Takes one sample of each prompt. All processes must call it."""
        own = [(request(prompt), answer(text)) for prompt, text in zip(prompts, completions, strict=True)]
        self._waiting += gather_object(own)[::group]
        if len(self._waiting) < _PROMPTS_COMPARED:
            return
        (asked, outputs), known, self._waiting = zip(*self._waiting, strict=True), set(self.guard.findings), []
        self.guard.check(step, Probe(asked, outputs, 0.0, 0.0))
        for kind, finding in self.guard.findings.items():
            if log and kind not in known:
                logger.warning(finding)
