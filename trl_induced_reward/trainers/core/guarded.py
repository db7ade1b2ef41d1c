"""A trainer whose policy can collapse, with its guard and any other controllers."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...callbacks.guard import CollapseGuard
from ...callbacks.probe import probe
from ...compute.language_model import LanguageModel
from ...protocols import Controller
from ...text.chat_settings import POLICY_SETTINGS
from ..base import TokenTrainer
from .feedback import Feedback

_PROBES_IN_A_RUN = 8
_LEAST_PROBE_SIZE, _SAMPLES_FOR_EACH_PROBED = 16, 16


class GuardedTrainer(TokenTrainer):
    guard: CollapseGuard | None = None
    _remedy: str | Mapping[str, str]  # for every finding, or for each

    def _watch(
        self, controllers: Sequence[Controller] = (), teacher: LanguageModel | None = None, length_is_free: bool = False
    ) -> None:
        """Whatever the policy does as its `teacher` does is no collapse."""
        args, policy, rows = self.args, self._policy, self._feed.first(self.args.probe_size)
        fits = args.max_completion_length < policy.encoder.max_length
        limit = args.max_completion_length if fits else policy.encoder.max_length // 2

        def teachers_outputs() -> Sequence[str]:
            assert teacher
            if self._source:
                self._source.wait()
            return probe(teacher, [{**row, POLICY_SETTINGS: args.chat_settings} for row in rows], limit).outputs

        guard = CollapseGuard(self._remedy, teachers_outputs if teacher else None, length_is_free)
        self.guard = None if args.collapse_guard == "off" else guard
        self.controllers = [*controllers, *filter(None, [self.guard])]
        self.remove_callback(Feedback)
        self.add_callback(
            Feedback(self.controllers, self.guard, lambda: probe(policy.readable(), rows, limit), self._meter)
        )

    def _cheap_probes(self) -> dict[str, Any]:
        """Settings under which a guard that only warns costs little of a run, however short or long."""
        args, steps = self.args, self._planned_steps
        if args.collapse_guard == "stop":
            return {}
        size = min(max(steps * args.completions_per_step // _SAMPLES_FOR_EACH_PROBED, _LEAST_PROBE_SIZE), 48)
        return {"probe_size": size, "probe_steps": min(max(steps // _PROBES_IN_A_RUN, 20), 100)}
