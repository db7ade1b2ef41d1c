"""The rewards that a run's options ask for."""

from typing import Any

from ..models.loading import find_file, require_folder
from ..models.server import is_url
from ..rewards.base import load_reward
from ..rewards.combined import AverageReward, ContrastReward, SparseReward
from ..rewards.fitted.ratio import RatioReward
from ..rewards.judges.judge import JudgeReward
from ..rewards.judges.reference import ReferenceReward
from ..rewards.judges.rubric import Rubric, as_rubric, named_columns, read_rubric
from ..rewards.routed import RoutedReward
from ..rewards.rules import CopyReward, RepetitionReward
from ..text.messages import template_fields
from .configs import LOADING, READING, policy_loading
from .opening import is_saved, large_model, open_reward
from .options import Options, given, run_settings
from .settings import LEARNED_REWARDS

START = "start"  # stands for the SFT model where a reward model is named


def choose_rewards(options: Options, start: str = "", learned: str | None = None) -> tuple[list[Any], list[float]]:
    """Rewards and their weights. `start` is the SFT model, and `learned` the folder of a reward learned from pairs."""
    settings = run_settings(options)
    if learned:
        main = load_reward(learned, **_loading(options))
    elif settings.routes:
        main = _routed(options, start)
    else:
        main = _main_reward(options, start)
    chosen: list[tuple[Any, float]] = [
        (SparseReward(main) if settings.sparse and hasattr(main, "score") else main, 1.0)
    ]
    if settings.copy_penalty:
        chosen.append((CopyReward(n=settings.copy_ngram), settings.copy_penalty))
    if settings.repetition_weight:
        chosen.append((RepetitionReward(n=settings.repetition_ngram), settings.repetition_weight))
    return [reward for reward, _ in chosen], [weight for _, weight in chosen]


def needs_start(options: Options) -> bool:
    """Whether the rewards can be made only after the first stage."""
    return any(
        part.reward in LEARNED_REWARDS
        or (part.reward == "induced" and START in [*(part.reward_model or [START]), part.reward_base_model])
        for part in map(run_settings, _parts(options))
    )


def reward_models(options: Options) -> list[str]:
    """The models, saved rewards and servers that the options name."""
    parts = map(run_settings, _parts(options))
    names = [name for part in parts for name in (*(part.reward_model or ()), part.reward_base_model)]
    return [name for name in (*names, options.get("labeler_name_or_path")) if name not in (None, START)]


def rubrics(options: Options) -> list[Rubric]:
    """Each judge's questions."""
    return [rubric for part in _parts(options) if (rubric := _rubric(part))]


def columns_read(options: Options) -> set[str]:
    """The columns that the rewards read beside the prompt. A row's own completion is its `reference`."""
    columns = {name for rubric in rubrics(options) for name in named_columns(rubric)}
    for part in _parts(options):
        columns.update(template_fields(part.get("reward_template") or ""))
        columns.update(given(part, "rubric_column").values())
        if part.get("reward", "induced") not in ("induced", *LEARNED_REWARDS):
            columns.add("reference")
    return {"reference" if name == "completion" else name for name in columns} | {
        *given(options, "route_column").values()
    }


def check_reward_models(options: Options) -> None:
    """Refuse a name that is neither a folder nor on the Hub, without loading any weights."""
    for name in reward_models(options):
        if not is_url(name):
            require_folder(name)
            find_file(name, "config.json")


def _routes(options: Options) -> dict[Any, list[Options]]:
    """For each route, the options of each of its rewards. The run's own are their defaults."""
    shared = {name: value for name, value in options.items() if name not in ("routes", "route_column")}
    routes = run_settings(options).routes or {}
    return {route: [shared | {"reward_model": [START]} | own for own in parts] for route, parts in routes.items()}


def _parts(options: Options) -> list[Options]:
    """The options of each main reward: the run's, or those of its routes."""
    return [part for parts in _routes(options).values() for part in parts] or [options]


def _routed(options: Options, start: str) -> Any:
    different = {repr(part): part for part in _parts(options)}  # a reward that serves two routes is loaded once
    made = {key: _main_reward(part, start) for key, part in different.items()}
    rewards = {route: [made[repr(part)] for part in parts] for route, parts in _routes(options).items()}
    return RoutedReward(rewards, column=options["route_column"])


def _main_reward(options: Options, start: str) -> Any:
    settings, reading = run_settings(options), given(options, *READING)
    names = settings.reward_model or [START]
    template = {"template": settings.reward_template} if settings.reward_template else {}
    if settings.reward != "induced":
        return ReferenceReward(settings.reward)
    if settings.asks_a_judge:
        model, loading = _source(options, names[0], start)
        return JudgeReward(model, _rubric(options), rubric_column=settings.rubric_column, **loading)

    def opened(name: str, arguments: Options) -> Any:
        model, loading = _source(options, name, start)
        return open_reward(model, **arguments, **loading)

    if settings.reward_base_model:
        return RatioReward(*(opened(name, reading | template) for name in (*names, settings.reward_base_model)))
    changes = (settings.reward_model, template, settings.sparse, settings.contrast_weight, settings.reward_reduction)
    if not any(changes) and _loading(options) == given(options, *LOADING):
        return None  # the trainer induces it from its own copy of the SFT model
    reduction = {"reduction": settings.reward_reduction or ("sum" if settings.sparse else "informative")}
    models = [opened(name, template if is_saved(name) else reading | template | reduction) for name in names]
    if settings.contrast_weight:
        models = [ContrastReward(model, weight=settings.contrast_weight) for model in models]
    return models[0] if len(models) == 1 else AverageReward(models)


def _rubric(options: Options) -> Rubric:
    return as_rubric([options.get("question"), read_rubric(options["rubric"]) if options.get("rubric") else None])


def _source(options: Options, name: str, start: str) -> tuple[str, Options]:
    """Where a reward model is, and the arguments that load it."""
    if name == START:
        return start, policy_loading(options) | _loading(options)
    if is_url(name):
        return name, {"tokenizer": options["reward_tokenizer"]} if options.get("reward_tokenizer") else {}
    return name, _loading(options)


def _loading(options: Options) -> Options:
    """Arguments of `from_pretrained` for a reward model. With no `dtype` among them, the loader chooses it."""
    names = ("load_in_4bit", "load_in_8bit", "device_map", "dtype")
    own = {name: options[f"reward_{name}"] for name in names if f"reward_{name}" in options}
    return given(options, *LOADING) | large_model(**own)
