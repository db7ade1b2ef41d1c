"""Samples and scores many steps' rollouts at once, which is possible because the behavior policy stays fixed."""

import copy
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate, pairwise
from typing import Any, Generic, TypeVar

import torch
from transformers import TrainerState

from ..compute.inference import on_every_process
from ..protocols import Decoding, Ids, Rollout, Row, Sample, Signals, Tokens
from ..text.chat_settings import POLICY_SETTINGS
from ..text.encoding import Encoder
from .episodes import Episodes

T = TypeVar("T")
Job = Callable[[], list[T]]  # gives a result for each step


def rollout_of(encoder: Encoder, row: Row, prompt: Ids, sample: Sample, state: TrainerState | None) -> Rollout:
    text, truncated = encoder.decode(sample.ids), encoder.is_truncated(sample.ids)
    if encoder.chat_settings:
        row = {**row, POLICY_SETTINGS: encoder.chat_settings}
    return Rollout(row, Tokens(prompt, tuple(sample.ids)), sample.log_probs, text, truncated, state)


class RolloutBuffer:
    """This process's rollouts. They wait as token ids, and are scored only a few steps before they train.

    All processes must make the same calls.

    Args:
        requests: Gives a step's rows, each with its seed.
        sample: Samples completions, as `Sampler.sample` does.
        score: Gives each reward's signals for some rollouts.
        sampled_steps: The most steps that are sampled at once.
        scored_steps: The most steps that are scored at once.
        overlap_on: A device on which another thread prepares the next steps during the update.
        before_work: Called on every process before a frozen model is used.
        steps_per_epoch: Sets the epoch in the `trainer_state` that reward functions get.
        episodes: Plays episodes with tools, in place of single completions.
        in_lockstep: Whether every process must call `sample` equally often.
    """

    def __init__(
        self,
        requests: Callable[[int], Sequence[tuple[Row, int]]],
        sample: Callable[[Sequence[Ids], Decoding, Sequence[int]], list[Sample]],
        score: Callable[[Sequence[Rollout]], dict[str, Signals]],
        decoding: Decoding,
        encoder: Encoder,
        sampled_steps: int,
        scored_steps: int,
        overlap_on: torch.device | None = None,
        before_work: Callable[[], None] = lambda: None,
        steps_per_epoch: int | None = None,
        episodes: Episodes | None = None,
        in_lockstep: bool = False,
    ) -> None:
        self._episodes, self._in_lockstep = episodes, in_lockstep
        self._requests, self._sample, self._score, self._decoding = requests, sample, score, decoding
        self._encoder, self._decoder = encoder, copy.deepcopy(encoder)  # a tokenizer must not be used by two threads
        self._sampled = _Window[list[Rollout]](sampled_steps, overlap_on)
        self._scored = _Window[dict[str, Signals]](scored_steps, overlap_on)
        self.sampled_steps, self.scored_steps, self.overlap_on = sampled_steps, scored_steps, overlap_on
        self._before_work, self._steps_per_epoch = before_work, steps_per_epoch

    @property
    def waiting(self) -> list[Rollout]:
        """The rollouts of all the steps that were last sampled."""
        return [rollout for rollouts in self._sampled.results.values() for rollout in rollouts]

    def rollouts(self, state: TrainerState, period: range) -> list[Rollout]:
        """The current step's rollouts. Nothing is sampled past the end of `period`, when the next sync is due."""

        def prepare(steps: range) -> Job[list[Rollout]]:
            self._before_work()
            states = [self._state_at(state, step) for step in steps]
            asked = [(later, *request) for later in states for request in self._requests(later.global_step)]
            laters, rows, seeds = zip(*asked, strict=True)
            prompts = [self._encoder.prompt(row, self._decoding.max_new_tokens) for row in rows if not self._episodes]

            def job() -> list[list[Rollout]]:
                if self._episodes:
                    rollouts = self._played(self._episodes, rows, seeds, laters)
                else:
                    samples = zip(rows, prompts, self._sample(prompts, self._decoding, seeds), laters, strict=True)
                    rollouts = [rollout_of(self._decoder, *each) for each in samples]
                size = len(rollouts) // len(steps)
                return [rollouts[start : start + size] for start in range(0, len(rollouts), size)]

            return job

        return on_every_process(lambda: self._sampled.get(state.global_step, period, prepare))

    def signals(self, step: int) -> dict[str, Signals]:
        """Each reward's signals for the step's rollouts."""

        def prepare(steps: range) -> Job[dict[str, Signals]]:
            self._before_work()
            by_step = [self._sampled.results[step] for step in steps]

            def job() -> list[dict[str, Signals]]:
                rollouts = [rollout for each in by_step for rollout in each]
                signals, lengths = self._score(rollouts), [len(rollout.tokens.completion) for rollout in rollouts]
                parts = [slice(*ends) for ends in pairwise([0, *accumulate(map(len, by_step))])]
                return [{name: each.select(part, lengths) for name, each in signals.items()} for part in parts]

            return job

        return on_every_process(lambda: self._scored.get(step, self._sampled.steps, prepare))

    def wait(self) -> None:
        """Return once no other thread uses the sampler or the rewards."""
        self._sampled.wait()
        self._scored.wait()

    def clear(self) -> None:
        self._sampled.clear()
        self._scored.clear()

    def _played(self, episodes: Episodes, rows: Any, seeds: Any, states: Any) -> list[Rollout]:
        def play(places: list[int]) -> list[Rollout]:
            own_rows, own_seeds, own_states = ([column[i] for i in places] for column in (rows, seeds, states))
            return episodes.play(
                self._encoder,
                self._sample,
                own_rows,
                own_seeds,
                self._decoding,
                own_states,
                in_lockstep=self._in_lockstep,
            )

        played = zip(episodes.once(rows, seeds, play), states, strict=True)
        return [rollout._replace(trainer_state=state) for rollout, state in played]

    def _state_at(self, state: TrainerState, step: int) -> TrainerState:
        later = copy.copy(state)
        later.global_step, later.epoch = step, step / (self._steps_per_epoch or state.max_steps)
        return later


class _Window(Generic[T]):
    """Results for at most `size` steps. Its bounds depend only on the step, so a resumed run makes the same batches."""

    steps: range
    results: dict[int, T]

    def __init__(self, size: int, overlap_on: torch.device | None) -> None:
        self._size, self._device = size, overlap_on
        self._next: tuple[range, Future[list[T]]] | None = None
        self.clear()

    def get(self, step: int, within: range, prepare: Callable[[range], Job[T]]) -> T:
        """`prepare` runs in this thread, and the job that it returns may run in another."""
        if step not in self.results:
            start = step - (step - within.start) % self._size
            steps, prepared = range(start, min(start + self._size, within.stop)), self._next
            self.clear()
            results = prepared[1].result() if prepared and prepared[0] == steps else prepare(steps)()
            self.steps, self.results = steps, dict(zip(steps, results, strict=True))
            if self._device and (following := range(steps.stop, min(steps.stop + self._size, within.stop))):
                worker = ThreadPoolExecutor(1, initializer=_use, initargs=(self._device,))
                self._next = following, worker.submit(prepare(following))
                worker.shutdown(wait=False)
        return self.results[step]

    def wait(self) -> None:
        if self._next:
            self._next[1].exception()

    def clear(self) -> None:
        self.wait()
        self.steps, self.results, self._next = range(0), {}, None


def _use(device: torch.device) -> None:
    """Select the device in a new thread, which would otherwise use the first GPU."""
    if device.type != "cpu" and device.index is not None:
        torch.accelerator.set_device_index(device.index)
