"""The settings of a run that belong to no trainer: data, first stage, rewards and evaluation."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from os import PathLike
from typing import Any

from .tasks import TASKS, parse_decoding

# Each method is a trainer and the settings that make it that method.
METHODS: dict[str, tuple[str, dict[str, Any]]] = {
    "synced": ("synced", {}),
    "thesis": ("thesis", {}),
    "teacher_forcing": ("teacher_forcing", {}),
    "self_training": ("self_training", {}),
    "gold_s": ("gold", {"gold_reward": "s"}),
    "gold_p": ("gold", {"gold_reward": "p"}),
    "sparse": ("synced", {"sparse": True}),
    "regression": ("synced", {"reward": "regression"}),
    "regression_sparse": ("synced", {"reward": "regression", "sparse": True}),
    "fitted": ("synced", {"reward": "fitted"}),
    "bleu": ("synced", {"reward": "bleu"}),
    "gold_synced": ("synced", {"after": "gold_s"}),
}
MOST_CURVE_ROWS = 500
LEARNED_REWARDS = ("fitted", "regression")  # from the pairs
REWARDS = ("induced", *LEARNED_REWARDS, "bleu", "chrf", "rouge1", "rouge2", "rougeL")
JUDGE_FLAGS = ("question", "rubric", "rubric_column")  # every command has these, and each route can too
_NOT_FOR_A_JUDGE = ("reward_base_model", "reward_template", "reward_reduction", "contrast_weight")
_FOR_A_ROUTE = (
    *("reward", "reward_model", *JUDGE_FLAGS, *_NOT_FOR_A_JUDGE, "reward_tokenizer"),
    *("reward_dtype", "reward_load_in_4bit", "reward_load_in_8bit", "reward_device_map"),
)

# The settings that say which rows there are.
DATA = {"dataset_name", "dataset_config", "completions_file", "unlabeled_dataset_name", "prompt_column"}
DATA |= {"completion_column", "chat", "validation_fraction"}
# An experiment's runs are compared on the same rows in the same way, so none can have its own of these.
SHARED = DATA | {"unlabeled_fraction", "task", "decodings", "eval_split", "max_eval_rows", "output_dir", "overwrite"}
# These change no weight, so a run may go on, or be scored again, with others.
INCIDENTAL = {
    *("output_dir", "overwrite", "start_dir", "merge_adapter", "resume_from_checkpoint", "max_batch_tokens"),
    *("methods", "seeds", "decodings", "eval_split", "max_eval_rows"),
    *("disable_tqdm", "report_to", "logging_steps", "log_completions"),
    *("vllm_server_base_url", "vllm_server_host", "vllm_server_port", "vllm_server_timeout", "vllm_group_port"),
    *("dataset_name", "unlabeled_dataset_name", "rubric"),  # what these files hold counts
    *("per_device_train_batch_size", "gradient_accumulation_steps"),  # and the size of a whole step
}


def _setting(default: Any, description: str) -> Any:
    return field(default=default, metadata={"help": description})


@dataclass(frozen=True)
class RunSettings:
    """Flags of `induced-reward train` and `compare`, and keys of their YAML files."""

    task: str = _setting("generic", f"Sets the metrics and the decoding: {', '.join(TASKS)}.")
    method: str = _setting("synced", f"For train: {', '.join(METHODS)}.")
    methods: list[str] | None = _setting(None, "For compare: methods, or names under `arms` in the YAML file.")
    seeds: list[int] | None = _setting(None, "For compare: a run of each method for each of these.")
    after: str | None = _setting(None, "A method that takes the first half of the steps.")
    overwrite: bool = _setting(False, "Replace what another run left in output_dir, once this one has finished.")
    merge_adapter: bool = _setting(False, "For train: also write the adapter merged into its base, in merged/.")

    dataset_name: str | None = _setting(None, "A file, a folder of splits or a Hub name.")
    dataset_config: str | None = _setting(None, "The configuration of a Hub data set.")
    completions_file: str | None = _setting(None, "A text file parallel to dataset_name, a completion on each line.")
    unlabeled_dataset_name: str | None = _setting(None, "Unlabeled prompts from elsewhere.")
    prompt_column: str | None = _setting(None, "The prompts' column, if its name is unusual.")
    completion_column: str | None = _setting(None, "The completions' column, if its name is unusual.")
    chat: bool = _setting(False, "Present each text prompt as a user's message.")
    validation_fraction: float = _setting(0.1, "Pairs held back if there is no validation split, at most 2,000.")
    unlabeled_fraction: float = _setting(0.5, "Pairs stripped of their completion if there are no unlabeled prompts.")
    max_pairs: int | None = _setting(None, "Use only this many labeled pairs.")
    max_unlabeled: int | None = _setting(None, "Use only this many unlabeled prompts.")
    mix_pairs: bool = _setting(False, "Mix teacher forcing on the pairs into the second stage.")

    teacher_forcing_steps: int | None = _setting(
        None, "The first stage's steps: two epochs, at least 50. 0 skips it, as is the default for a chat model."
    )
    teacher_forcing_learning_rate: float | None = _setting(None, "The first stage's. By default it suits the model.")
    teacher_forcing_batch_size: int = _setting(16, "The first stage's batch size on each device.")
    start_dir: str | None = _setting(None, "Where the first stage's model is kept, so that runs can share it.")

    reward: str = _setting("induced", f"The main reward: {', '.join(REWARDS)}.")
    reward_model: list[str] | None = _setting(
        None, "Models, saved rewards or servers to average. By default the SFT model."
    )
    reward_base_model: str | None = _setting(
        None, "Reward the ratio of reward_model to this one. 'start': the SFT model."
    )
    reward_tokenizer: str | None = _setting(None, "A served reward's tokenizer. By default its model's.")
    reward_dtype: str | None = _setting(None, "The reward model's precision, if it is not the policy's.")
    reward_load_in_4bit: bool = _setting(False, "Quantise the reward model to 4 bits.")
    reward_load_in_8bit: bool = _setting(False, "Quantise the reward model to 8 bits.")
    reward_device_map: str | None = _setting(
        None, "'auto' splits the reward model over the GPUs and offloads the rest."
    )
    reward_template: str | None = _setting(None, "The reward's view of the prompt. By default the policy's.")
    question: list[str] | None = _setting(None, "Yes-or-no questions that reward_model answers about each completion.")
    rubric: str | None = _setting(None, "A file of such questions, with their weights.")
    rubric_column: str | None = _setting(None, "A column in which each row brings its own questions.")
    routes: Any = _setting(None, "In the YAML file: for each value of route_column, a reward or a list of rewards.")
    route_column: str | None = _setting(None, "The column that names each row's route.")
    sparse: bool = _setting(False, "Give the main reward's score whole at the last token.")
    reward_reduction: str | None = _setting(None, "How an induced reward's advantages become that score.")
    contrast_weight: float = _setting(0.0, "Subtract this much of the reward without the prompt.")
    copy_penalty: float = _setting(
        0.0, "The penalty for a word that completes a run of copy_ngram words of the prompt."
    )
    copy_ngram: int = _setting(4, "The length of that run.")
    repetition_weight: float = _setting(0.0, "The penalty for each repeated run of repetition_ngram words.")
    repetition_ngram: int = _setting(3, "The length of that run.")
    regression_steps: int = _setting(300, "Training steps of the regression reward.")

    decodings: list[str] | None = _setting(None, "For the scores: greedy, num_beams=5, temperature=1 and the like.")
    eval_split: str | None = _setting(None, "'validation' or 'test'. By default the test split, if there is one.")
    max_eval_rows: int | None = _setting(None, "Score only the first rows of that split.")
    curve_rows: int | None = _setting(
        None, "Validation rows for each evaluation during training: 500, or fewer for the curves of a short run."
    )

    def __post_init__(self) -> None:
        for name in ("methods", "seeds", "reward_model", "question", "decodings"):
            if isinstance(value := getattr(self, name), str | int | PathLike):  # one item where a list may stand
                object.__setattr__(self, name, [value if isinstance(value, int) else str(value)])
        choices: dict[str, Iterable[str]] = {
            "task": TASKS,
            "method": METHODS,
            "reward": REWARDS,
            "after": METHODS,
            "eval_split": ("validation", "test"),
        }
        for name, allowed in choices.items():
            if (value := getattr(self, name)) is not None and value not in allowed:
                raise ValueError(f"{name} must be one of {', '.join(allowed)}, not {value!r}.")
        if not self.dataset_name:
            raise ValueError("dataset_name is missing: give a file, a folder of splits or a Hub name.")
        if not (0 <= self.validation_fraction < 1 and 0 <= self.unlabeled_fraction < 1):
            raise ValueError("validation_fraction and unlabeled_fraction must be in [0, 1).")
        for name in ("max_pairs", "max_unlabeled", "max_eval_rows", "curve_rows", "regression_steps"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise ValueError(f"{name} must be at least 1, not {value}.")
        if self.teacher_forcing_steps is not None and self.teacher_forcing_steps < 0:
            raise ValueError("teacher_forcing_steps must not be negative.")
        for decoding in self.decodings or ():
            parse_decoding(decoding)
        self._check_rewards()

    @property
    def asks_a_judge(self) -> bool:
        return bool(self.question or self.rubric or self.rubric_column)

    def _check_rewards(self) -> None:
        if bool(self.routes) != bool(self.route_column):
            raise ValueError("routes and route_column go together.")
        if self.routes:
            if (
                self.reward_model
                or self.reward_base_model
                or self.asks_a_judge
                or self.reward != "induced"
                or self.sparse
            ):
                raise ValueError("With routes, each route names its own reward. Leave out the run's, and sparse.")
            object.__setattr__(self, "routes", _as_routes(self.routes))
        if self.asks_a_judge:
            if len(self.reward_model or ()) != 1:
                raise ValueError("A question or a rubric needs one reward_model, as its judge.")
            if self.reward != "induced" or any(getattr(self, name) for name in _NOT_FOR_A_JUDGE):
                raise ValueError(f"A judge takes no other reward, and none of {', '.join(_NOT_FOR_A_JUDGE)}.")
        if self.reward_base_model and (
            len(self.reward_model or ()) > 1
            or self.reward != "induced"
            or self.contrast_weight
            or self.reward_reduction
        ):
            raise ValueError("reward_base_model takes one reward_model, and no other reward, contrast or reduction.")
        if self.reward_base_model in (self.reward_model or ["start"]):
            raise ValueError(
                "reward_base_model is the reward model itself, so their ratio would be 1. Name reward_model."
            )


def _as_routes(routes: Any) -> dict[Any, list[dict[str, Any]]]:
    """Each route's rewards as a list of their settings. A bare name stands for a `reward_model`."""
    if not isinstance(routes, dict):
        raise ValueError("routes must hold lines of the form `route: reward`, in the YAML file.")
    listed = {}
    for route, given in routes.items():
        parts = given if isinstance(given, list) else [given]
        listed[route] = [{"reward_model": str(part)} if isinstance(part, str | PathLike) else part for part in parts]
        if not parts or not all(part and isinstance(part, dict) for part in listed[route]):
            raise ValueError(
                f"The route {route!r} needs a reward model's name, a reward's settings, or a list of them."
            )
        for part in listed[route]:
            if unknown := part.keys() - _FOR_A_ROUTE:
                raise ValueError(f"A route has no setting {min(unknown)!r}. It has: {', '.join(_FOR_A_ROUTE)}.")
            if part.get("reward") in LEARNED_REWARDS:
                raise ValueError(f"A route cannot learn a {part['reward']} reward. Name one that `fit` has saved.")
    return listed
