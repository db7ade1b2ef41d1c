"""A frozen model's samples, drawn and scored many steps at once."""

import copy
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from transformers import TrainerState

from ...compute.inference import on_every_process
from ...protocols import Decoding, Ids, Rollout, Row, Sample, Signals, Tokens
from ...rewards.mixture import RewardMixture
from ...rewards.signals import selected
from ...text.chat_settings import POLICY_SETTINGS
from ...text.encoding import Encoder
from ...text.messages import plain, printable
from ...trl_internals import print_prompt_completions_sample
from .lookahead import Lookahead


class Scored(NamedTuple):
    rollouts: Sequence[Rollout]
    signals: dict[str, Signals]  # by reward
    scores: dict[str, list[float]]  # by their names in the logs

    def columns(self) -> Iterator[tuple[str, Any]]:
        yield from self.scores.items()
        yield from (column for signals in self.signals.values() for column in signals.metrics)

    def print(self, count: int | None, step: int) -> None:
        shown, extras = self.rollouts[:count], [column for s in self.signals.values() for column in s.extras]
        totals = torch.tensor(self.scores.get("reward", [0.0] * len(self.rollouts)))
        print_prompt_completions_sample(
            [printable(plain(rollout.row["prompt"])) for rollout in shown],
            [printable(rollout.text) for rollout in shown],
            {name.removeprefix("rewards/"): column for name, column in self.scores.items() if name != "reward"},
            (totals - totals.mean()).tolist(),  # older versions of TRL require this column
            step,
            extra={name: [printable(str(value)) for value in column] for name, column in extras},
        )


class RolloutSource:
    """This process's rollouts for each step. `requests(step)` gives their rows and seeds, and nothing else counts."""

    def __init__(
        self,
        requests: Callable[[int], Sequence[tuple[Row, int]]],
        sample: Callable[[Sequence[Ids], Decoding, Sequence[int]], list[Sample]],
        decoding: Decoding,
        encoder: Encoder,
        rewards: RewardMixture | None,
        ahead: Lookahead[Scored],
        make_whole: Callable[[], None] | None,
    ) -> None:
        self.rewards, self.seconds, self._make_whole = rewards, Counter[str](), make_whole
        self._requests, self._sample, self._decoding, self._ahead = requests, sample, decoding, ahead
        self._encoder, self._decoder = encoder, copy.deepcopy(encoder)  # a tokenizer must not be used by two threads

    def get(self, state: TrainerState, steps_per_epoch: int | None) -> Scored:
        def prepare(steps: range) -> Callable[[], list[Scored]]:
            if self._make_whole:
                self._make_whole()
            states = [copy.copy(state) for _ in steps]
            for step, later in zip(steps, states, strict=True):
                later.global_step, later.epoch = step, step / (steps_per_epoch or state.max_steps)
            asked = [(row, seed, later) for later in states for row, seed in self._requests(later.global_step)]
            prompts = [self._encoder.prompt(row, self._decoding.max_new_tokens) for row, _, _ in asked]
            return partial(self._roll_out, asked, prompts, len(steps))

        return on_every_process(lambda: self._ahead.get(prepare, state.global_step, state.max_steps))

    def evaluate(self, rows: Sequence[Row], completions: Sequence[Ids], state: TrainerState) -> Scored:
        """Completions that no step trains on."""
        self.wait()
        rollouts = [
            self._rollout(row, self._encoder.prompt(row, len(ids)), Sample(ids, torch.zeros(len(ids))), state)
            for row, ids in zip(rows, completions, strict=True)
        ]
        return self._scored(rollouts, self.rewards.signals(rollouts, penalties=False) if self.rewards else {})

    def wait(self) -> None:
        """Return once no other thread uses the rewards."""
        self._ahead.wait()

    def close(self) -> None:
        """Forget what was drawn ahead."""
        self._ahead.clear()

    def _roll_out(self, asked: list[tuple[Row, int, TrainerState]], prompts: list[Ids], steps: int) -> list[Scored]:
        started, (rows, seeds, states) = time.perf_counter(), zip(*asked, strict=True)
        samples = self._sample(prompts, self._decoding, seeds)
        sampled = time.perf_counter()
        rollouts = [self._rollout(*parts) for parts in zip(rows, prompts, samples, states, strict=True)]
        signals = self.rewards.signals(rollouts) if self.rewards else {}
        self.seconds.update(sampling=sampled - started, scoring=time.perf_counter() - sampled)  # type: ignore[call-overload]
        parts = [slice(k * len(rows) // steps, (k + 1) * len(rows) // steps) for k in range(steps)]
        return [self._scored(rollouts[p], {n: selected(s, rollouts, p) for n, s in signals.items()}) for p in parts]

    def _rollout(self, row: Row, prompt: Ids, sample: Sample, state: TrainerState) -> Rollout:
        text, truncated = self._decoder.decode(sample.ids), self._decoder.is_truncated(sample.ids)
        if settings := self._decoder.chat_settings:
            row = {**row, POLICY_SETTINGS: settings}
        return Rollout(row, Tokens(prompt, tuple(sample.ids)), sample.log_probs, text, truncated, state)

    def _scored(self, rollouts: Sequence[Rollout], signals: dict[str, Signals]) -> Scored:
        return Scored(rollouts, signals, self.rewards.scores(signals) if self.rewards else {})
