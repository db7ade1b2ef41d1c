"""What `evaluate` and `predict` measure, by greedy decoding."""

import inspect
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean
from typing import Any

import numpy as np
import torch
from transformers import TrainerState

from ..callbacks.meter import Meter
from ..compute.inference import generate, map_over_ranks, on_every_process, own_share, token_losses
from ..compute.language_model import LanguageModel
from ..compute.sampling import derive_seed
from ..protocols import Decoding, Ids, Rollout, Row, Sample
from ..rewards.mixture import RewardMixture
from ..rollouts.buffer import rollout_of
from ..rollouts.episodes import Episodes, tool_metrics
from ..text.encoding import Encoder
from ..text.messages import answer, plain
from ..text.vocabularies import SharedVocabulary

_SCORED_AT_ONCE = 256


@contextmanager
def keeping_random_state() -> Iterator[None]:
    """Rewards and metrics may draw random numbers during an evaluation, and training must not notice."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def is_labeled(rows: Sequence[Row]) -> bool:
    return all(row.get("completion") is not None for row in rows)


def measure(
    policy: LanguageModel,
    rows: Sequence[Row],
    rewards: RewardMixture | None,
    compute_metrics: Callable[..., dict[str, float]],
    args: Any,
    state: TrainerState,
    episodes: Episodes | None = None,
) -> tuple[list[Ids], dict[str, float]]:
    """The completions, and their metrics. All processes must call it."""
    size, encoder, metrics, completions = args.per_device_eval_batch_size, policy.encoder, dict[str, float](), []
    if not args.prediction_loss_only:
        if rewards and args.should_log:
            rewards.announce(len(rows))
        if episodes and rewards:
            played, metrics = _play(policy, rows, episodes, rewards, args, state)
            completions, predictions, truncated = map(list, zip(*played, strict=True))
        else:
            completions = generate(policy, rows, Decoding(args.max_completion_length), at_once=size)
            metrics = _mean_rewards(encoder, rows, completions, rewards, args, state) if rewards else {}
            predictions, truncated = [*map(encoder.decode, completions)], [*map(encoder.is_truncated, completions)]
        metrics["completions/clipped_ratio"] = fmean(truncated)
        metrics |= compute_metrics(
            predictions=predictions,
            references=[answer(row["completion"]) for row in rows] if is_labeled(rows) else None,
            sources=[plain(row["prompt"]) for row in rows],
            **({"truncated": truncated} if "truncated" in inspect.signature(compute_metrics).parameters else {}),
        )
    if is_labeled(rows):
        rows = [episodes.with_tools(row) for row in rows] if episodes else rows
        metrics["loss"] = fmean(loss for row in token_losses(policy, rows, at_once=size) for loss in row)
    return completions, metrics


def _mean_rewards(
    encoder: Encoder, rows: Sequence[Row], completions: Sequence[Ids], rewards: RewardMixture, args: Any, state: Any
) -> dict[str, float]:
    meter, reader = Meter(), rewards.encoder
    if not SharedVocabulary.of(reader, encoder):  # self-training's rewards read a labeler's tokens
        completions = [
            reader.located_pair(row, encoder.decode(ids), stop=not encoder.is_truncated(ids))[0].completion
            for row, ids in zip(rows, completions, strict=True)
        ]

    def score() -> None:
        for part in own_share(len(rows), min(args.per_device_eval_batch_size, _SCORED_AT_ONCE)):
            rollouts = [
                rollout_of(reader, row, reader.prompt(row, len(ids)), Sample(ids, torch.zeros(len(ids))), state)
                for row, ids in zip(rows[part], completions[part], strict=True)
            ]
            _score(rollouts, rewards, meter, args, part.start == 0)

    on_every_process(score)
    return _summary(meter)


def _play(
    policy: LanguageModel, rows: Sequence[Row], episodes: Episodes, rewards: RewardMixture, args: Any, state: Any
) -> tuple[list[tuple[Ids, str, bool]], dict[str, float]]:
    """Each greedy episode's own tokens, its last reply and whether it was truncated, and the episodes' metrics."""
    meter, decoding = Meter(), Decoding(args.max_completion_length)

    def play(part: slice) -> list[tuple[Ids, str, bool]]:
        seeds = [derive_seed(args.seed, "evaluation", place) for place in range(len(rows))[part]]
        rollouts = episodes.play(policy.encoder, policy.sample, rows[part], seeds, decoding, [state] * len(seeds))
        meter.add(tool_metrics(rollouts))
        _score(rollouts, rewards, meter, args, part.start == 0)
        return [(r.tokens.completion, answer(r.episode.messages[-1:]), r.truncated) for r in rollouts if r.episode]

    return map_over_ranks(len(rows), play, min(args.per_device_eval_batch_size, _SCORED_AT_ONCE)), _summary(meter)


def _score(rollouts: Sequence[Rollout], rewards: RewardMixture, meter: Meter, args: Any, is_first: bool) -> None:
    signals = rewards.signals(rollouts, penalties=False)
    meter.add(rewards.columns(signals, rollouts))
    if is_first and getattr(args, "log_completions", False):
        rewards.print(rollouts, signals, args.num_completions_to_print, rollouts[0].trainer_state.global_step)


def _summary(meter: Meter) -> dict[str, float]:
    # Greedy outputs have no behavior log-probabilities to measure a KL with.
    return {name: value for name, value in meter.drain().items() if name != "kl/teacher"}
