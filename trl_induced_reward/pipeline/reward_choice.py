"""The rewards that a run's settings ask for."""

from collections.abc import Callable
from typing import Any

from ..models.server import is_url
from ..rewards.base import load_reward
from ..rewards.combined import AverageReward, ContrastReward, SparseReward
from ..rewards.fitted.ratio import RatioReward
from ..rewards.judges.reference import ReferenceReward
from ..rewards.rules import CopyReward, RepetitionReward
from .opening import is_saved, open_reward
from .settings import LEARNED_REWARDS
from .stage import Stage


def open_for(stage: Stage, name: str, start: str = "", **settings: Any) -> Any:
    """One of the run's reward models, loaded as its flags ask."""
    if name == "start":
        return open_reward(start, **settings, **stage.own_loading | stage.reward_loading)
    served = {"tokenizer": stage.settings.reward_tokenizer} if stage.settings.reward_tokenizer else {}
    return open_reward(name, **settings, **served if is_url(name) else stage.reward_loading)


def choose_rewards(stage: Stage, start: str, learned: Callable[[], str]) -> tuple[list[Any], list[float]]:
    """Rewards and their weights. `learned()` gives the folder of the regression or the fitted reward."""
    settings, view = stage.settings, stage.view
    template = {"template": settings.reward_template} if settings.reward_template else {}
    reduction = settings.reward_reduction or ("sum" if settings.sparse else "informative")
    main: Any
    if settings.reward in LEARNED_REWARDS:
        main = load_reward(learned(), **stage.reward_loading)
    elif settings.reward != "induced":
        main = ReferenceReward(settings.reward)
    elif settings.reward_base_model:
        names = (*(settings.reward_model or ["start"]), settings.reward_base_model)
        main = RatioReward(*(open_for(stage, name, start, **view | template) for name in names))
    elif (
        settings.reward_model
        or template
        or settings.sparse
        or settings.contrast_weight
        or settings.reward_reduction
        or stage.reward_loading != stage.loading
    ):
        models = [
            open_for(
                stage,
                name,
                start,
                **template | ({} if is_saved(name) else {**view, **template, "reduction": reduction}),
            )
            for name in settings.reward_model or ["start"]
        ]
        if settings.contrast_weight:
            models = [ContrastReward(model, weight=settings.contrast_weight) for model in models]
        main = models[0] if len(models) == 1 else AverageReward(models)
    else:
        main = None  # the trainer induces it from its own copy of the SFT model

    chosen: list[tuple[Any, float]] = [
        (SparseReward(main) if settings.sparse and hasattr(main, "score") else main, 1.0)
    ]
    if settings.copy_penalty:
        chosen.append((CopyReward(n=settings.copy_ngram), settings.copy_penalty))
    if settings.repetition_penalty:
        chosen.append((RepetitionReward(n=settings.repetition_ngram), settings.repetition_penalty))
    return [reward for reward, _ in chosen], [weight for _, weight in chosen]
