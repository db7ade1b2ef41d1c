"""The rewards that a run's settings ask for."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..rewards.base import REWARD_FILE, Reward, load_reward
from ..rewards.baselines.reference import ReferenceReward
from ..rewards.combined import AverageReward, ContrastReward, SparseReward
from ..rewards.induced import InducedRewardModel
from ..rewards.ratio import RatioReward, refuse_single_model_settings
from ..rewards.rules import CopyReward, RepetitionReward
from ..storage import read_record
from .settings import LEARNED_REWARDS
from .stage import Stage


def open_reward(name: str, **kwargs: Any) -> Reward:
    """A saved reward of any kind, or the reward induced from a model."""
    saved = Path(name) / REWARD_FILE
    if not saved.is_file() or read_record(saved)["kind"] == "InducedRewardModel":
        return InducedRewardModel.from_pretrained(name, **kwargs)
    return load_reward(name, **kwargs)


def open_ratio(tuned: str, base: str, **kwargs: Any) -> Reward:
    refuse_single_model_settings(kwargs)
    return RatioReward(*(open_reward(name, **kwargs) for name in (tuned, base)))  # type: ignore[arg-type]


def choose_rewards(stage: Stage, start: str, learned: Callable[[], str]) -> tuple[list[Any], list[float]]:
    """Rewards and their weights. `learned()` gives the folder of the regression or the fitted reward."""
    settings, view, loading = stage.settings, stage.view, stage.loading
    template = {"template": settings.reward_template} if settings.reward_template else {}
    reduction = settings.reward_reduction or ("sum" if settings.sparse else "informative")
    main: Any
    if settings.reward in LEARNED_REWARDS:
        main = load_reward(learned(), **loading)
    elif settings.reward != "induced":
        main = ReferenceReward(settings.reward)
    elif settings.reward_base_model:
        tuned, base = (
            start if name == "start" else name
            for name in (*(settings.reward_model or ["start"]), settings.reward_base_model)
        )
        main = open_ratio(tuned, base, **view | template, **loading)
    elif settings.reward_model or template or settings.sparse or settings.contrast_weight or settings.reward_reduction:
        models: list[Any] = [
            open_reward(name, **template, **its)
            if (Path(name) / REWARD_FILE).is_file()
            else InducedRewardModel.from_pretrained(name, **{**view, **template}, reduction=reduction, **its)
            for given in settings.reward_model or ["start"]
            for name, its in [(start, stage.own_loading) if given == "start" else (given, loading)]
        ]
        if settings.contrast_weight:
            models = [ContrastReward(model, weight=settings.contrast_weight) for model in models]
        main = models[0] if len(models) == 1 else AverageReward(models)
    else:
        main = None  # the trainer induces it from its own copy of the start

    chosen: list[tuple[Any, float]] = [
        (SparseReward(main) if settings.sparse and hasattr(main, "score") else main, 1.0)
    ]
    if settings.copy_penalty:
        chosen.append((CopyReward(n=settings.copy_ngram), settings.copy_penalty))
    if settings.repetition_penalty:
        chosen.append((RepetitionReward(n=settings.repetition_ngram), settings.repetition_penalty))
    return [reward for reward, _ in chosen], [weight for _, weight in chosen]
