"""Builds the rewards that the command's flags ask for.

`open_reward` makes one reward. The scoring commands call it with their flags, and `training_rewards` calls it for each
model that a training run names.
"""

from json import JSONDecodeError
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import BitsAndBytesConfig

from ..induced_reward_model import InducedRewardModel
from ..models.loading import find_file, load_tokenizer, require_folder
from ..models.server import is_url
from ..rewards.base import REWARD_FILE, load_reward
from ..rewards.combined import AverageReward, ContrastReward, SparseReward
from ..rewards.fitted.ratio import RatioReward, refuse_single_model_settings
from ..rewards.judges.judge import JudgeReward
from ..rewards.judges.reference import ReferenceReward
from ..rewards.judges.rubric import Rubric, as_rubric, named_columns, read_rubric
from ..rewards.judges.scale import parse_answers
from ..rewards.routed import RoutedReward
from ..rewards.rules import CopyReward, RepetitionReward
from ..rewards.teacher.served import ServedRewardModel
from ..storage.formats import read_record
from ..text.messages import template_fields
from .settings import JUDGE_FLAGS, LEARNED_REWARDS, LOADING, READING, Options, given, policy_loading, run_settings

START = "start"  # in place of a reward model's name, this means the SFT model
_REWARD_LOADING = ("dtype", "load_in_4bit", "load_in_8bit", "device_map")  # `train` has them as `--reward_dtype` etc.


def open_reward(model: str, base_model: str | None = None, **flags: Any) -> Any:
    """Make one reward from a model's name, a saved reward's folder or a server's address.

    `flags` have the names that `induced-reward score` gives them. Any of `JUDGE_FLAGS` makes the model a judge. With
    `base_model`, the reward is the log-ratio of the two models. Other flags go to the reward's constructor.
    """
    judging = {name: value for name in JUDGE_FLAGS if (value := flags.pop(name, None)) not in (None, False)}
    if base_model is not None:
        if judging:
            raise ValueError("A judge is one model. Leave out --base_model.")
        refuse_single_model_settings(flags)
        return RatioReward(open_reward(model, **flags), open_reward(base_model, **flags))
    arguments = loading_arguments(**flags)
    if is_url(model):
        arguments.pop("trust_remote_code", None)
    elif isinstance(arguments.get("tokenizer"), str):
        arguments["tokenizer"] = load_tokenizer(arguments["tokenizer"])
    try:
        if judging:
            return _open_judge(model, judging, arguments)
        if is_url(model):
            return ServedRewardModel(model, **arguments)
        if _saved_kind(model):
            return load_reward(model, **arguments)
        return InducedRewardModel.from_pretrained(model, **arguments)
    except (JSONDecodeError, SafetensorError) as error:  # neither error names its file
        raise ValueError(f"A file in {model} is damaged: {error}") from error


def _open_judge(model: str, judging: Options, arguments: Options) -> Any:
    """A saved judge is asked the given questions in place of its own."""
    if unused := [name for name in ("template", "system_prompt", "tools", "value", "reduction") if name in arguments]:
        raise ValueError(f"A judge takes no --{unused[0]}. Its question can name columns, as in {{reference}}.")
    if judging.keys() & {"question", "rubric", "rubric_column"}:
        arguments |= {"questions": _questions(judging), "rubric_column": judging.get("rubric_column")}
    if "answers" in judging:
        arguments["answers"] = parse_answers(judging["answers"])
    if "hide_prompt" in judging:
        arguments["show_prompt"] = False
    if "by_sentence" in judging:
        arguments["dense"] = True
    arguments |= given(judging, "base_url")
    return load_reward(model, **arguments) if _saved_kind(model) == "JudgeReward" else JudgeReward(model, **arguments)


def loading_arguments(load_in_4bit: bool = False, load_in_8bit: bool = False, **arguments: Any) -> Options:
    """Turn the two quantization flags into `from_pretrained`'s `quantization_config`, and keep the other arguments."""
    if load_in_4bit and load_in_8bit:
        raise ValueError("Choose 4 bits or 8, not both.")
    if load_in_4bit or load_in_8bit:
        default = torch.bfloat16 if torch.accelerator.is_available() else torch.float32
        compute_dtype = getattr(torch, arguments.get("dtype", ""), default)
        arguments["quantization_config"] = BitsAndBytesConfig(
            load_in_8bit, load_in_4bit, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=compute_dtype
        )
    return arguments


def training_rewards(options: Options, start: str = "", learned: str | None = None) -> tuple[list[Any], list[float]]:
    """A training run's rewards and their weights.

    `start` is the SFT model, and `learned` is the folder of a reward that the run has learned from its pairs.
    """
    settings = run_settings(options)
    if learned:
        main = open_reward(learned, **_loading_flags(options, learned))
    elif settings.routes:
        distinct = {repr(part): part for part in _main_options(options)}  # two routes can share one loaded reward
        made = {key: _main_reward(part, start) for key, part in distinct.items()}
        routes = {route: [made[repr(part)] for part in parts] for route, parts in _routes(options).items()}
        main = RoutedReward(routes, column=options["route_column"])
    else:
        main = _main_reward(options, start)
    rewards, weights = [SparseReward(main) if settings.sparse and hasattr(main, "score") else main], [1.0]
    if settings.copy_penalty:
        rewards.append(CopyReward(n=settings.copy_ngram))
        weights.append(settings.copy_penalty)
    if settings.repetition_weight:
        rewards.append(RepetitionReward(n=settings.repetition_ngram))
        weights.append(settings.repetition_weight)
    return rewards, weights


def _main_reward(options: Options, start: str) -> Any:
    """The reward that `reward_model` and its flags describe. None tells the trainer to use its initial policy."""
    settings = run_settings(options)
    if settings.reward != "induced":
        return ReferenceReward(settings.reward)

    def opened(name: str, flags: Options) -> Any:
        return open_reward(start if name == START else name, **flags, **_loading_flags(options, name))

    names = settings.reward_model or [START]
    if settings.asks_a_judge:
        return opened(names[0], given(options, *JUDGE_FLAGS))
    template = {"template": settings.reward_template} if settings.reward_template else {}
    reading = given(options, *READING) | template
    if settings.reward_base_model:
        return RatioReward(opened(names[0], reading), opened(settings.reward_base_model, reading))
    changes = (settings.reward_model, template, settings.sparse, settings.contrast_weight, settings.reward_reduction)
    if not any(changes) and not _own_loading_flags(options):
        return None
    reading["reduction"] = settings.reward_reduction or ("sum" if settings.sparse else "informative")
    models = [opened(name, template if _saved_kind(name) else reading) for name in names]
    if settings.contrast_weight:
        models = [ContrastReward(model, weight=settings.contrast_weight) for model in models]
    return models[0] if len(models) == 1 else AverageReward(models)


def _loading_flags(options: Options, name: str) -> Options:
    """How a training run loads one of its reward models."""
    if options.get("base_url"):
        return _own_loading_flags(options)  # a hosted judge takes none of these, and its error names the flag
    if is_url(name):
        return {"tokenizer": options["reward_tokenizer"]} if options.get("reward_tokenizer") else {}
    own = _own_loading_flags(options)
    flags = (policy_loading(options) if name == START else given(options, *LOADING)) | own
    if not options.get("offload_frozen"):
        return flags
    if placed := own.keys() - {"dtype"}:
        raise ValueError(f"offload_frozen cannot move a model that has reward_{min(placed)}. Leave out one of the two.")
    # The model may be too large for the GPU, so it waits in host memory until the trainer takes it over.
    return flags | {"device_map": {"": "cpu"}}


def _own_loading_flags(options: Options) -> Options:
    """The flags that load the reward model differently from the policy."""
    own = {name: options.get(f"reward_{name}") for name in _REWARD_LOADING}
    return {name: value for name, value in own.items() if value}


def needs_start(options: Options) -> bool:
    """Whether the rewards depend on the SFT model, and so cannot be built before the first stage has run."""
    return any(
        part.reward in LEARNED_REWARDS
        or (part.reward == "induced" and START in [*(part.reward_model or [START]), part.reward_base_model])
        for part in map(run_settings, _main_options(options))
    )


def reward_models(options: Options) -> list[str]:
    """The models, saved rewards and servers that the options name."""
    parts = map(run_settings, _main_options(options))
    names = [name for part in parts for name in (*(part.reward_model or ()), part.reward_base_model)]
    return [name for name in (*names, options.get("labeler_name_or_path")) if name not in (None, START)]


def check_reward_models(options: Options) -> None:
    """Refuse a model's name that is neither a folder nor on the Hub. No weights are loaded."""
    hosted = [run_settings(part).reward_model for part in _main_options(options) if part.get("base_url")]
    for name in reward_models(options):
        if not (is_url(name) or [name] in hosted or _saved_kind(name)):
            require_folder(name)
            find_file(name, "config.json")


def rubrics(options: Options) -> list[Rubric]:
    """The questions of each judge in the run."""
    return [rubric for part in _main_options(options) if (rubric := _questions(part))]


def columns_read(options: Options) -> set[str]:
    """The columns that the rewards read, apart from the prompt. A row's own completion is called `reference`."""
    columns = {name for rubric in rubrics(options) for name in named_columns(rubric)}
    for part in _main_options(options):
        columns.update(template_fields(part.get("reward_template") or ""), given(part, "rubric_column").values())
        if part.get("reward", "induced") not in ("induced", *LEARNED_REWARDS):
            columns.add("reference")
    columns = {"reference" if name == "completion" else name for name in columns}
    return columns.union(given(options, "route_column").values())


def _routes(options: Options) -> dict[Any, list[Options]]:
    """For each route, the options of each of its rewards. The run's own options are their defaults."""
    shared = {name: value for name, value in options.items() if name not in ("routes", "route_column")}
    routes = run_settings(options).routes or {}
    return {route: [shared | {"reward_model": [START]} | own for own in parts] for route, parts in routes.items()}


def _main_options(options: Options) -> list[Options]:
    """The options of every reward on a route. A run without routes has one main reward, with the run's options."""
    return [part for parts in _routes(options).values() for part in parts] or [options]


def _questions(flags: Options) -> Rubric:
    return as_rubric([flags.get("question"), read_rubric(flags["rubric"]) if flags.get("rubric") else None])


def _saved_kind(name: str) -> str | None:
    """If this is the folder of a saved reward, the kind of that reward."""
    path = Path(name, REWARD_FILE)
    return read_record(path)["kind"] if path.is_file() else None
