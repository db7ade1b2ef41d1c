"""The settings of a run that belong to no trainer: data, first stage, rewards and evaluation."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from os import PathLike
from typing import Any

from .tasks import TASKS, parse_decoding

Options = dict[str, Any]  # the settings that the user gave, by the names of their flags

# For each method, its trainer and the settings that it gives that trainer.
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
LEARNED_REWARDS = ("fitted", "regression")  # a run learns these from its pairs
REWARDS = ("induced", *LEARNED_REWARDS, "bleu", "chrf", "rouge1", "rouge2", "rougeL")
# Every command has these, and each route can too.
JUDGE_FLAGS = ("question", "rubric", "rubric_column", "answers", "base_url", "hide_prompt", "by_sentence")
_NOT_FOR_A_JUDGE = ("reward_base_model", "reward_template", "reward_reduction", "contrast_weight")
_FOR_A_ROUTE = (
    *("reward", "reward_model", *JUDGE_FLAGS, *_NOT_FOR_A_JUDGE, "reward_tokenizer"),
    *("reward_dtype", "reward_load_in_4bit", "reward_load_in_8bit", "reward_device_map"),
)

READING = ("template", "system_prompt", "chat_template_kwargs", "tools", "max_length")  # how a model reads a row
LOADING = ("dtype", "attn_implementation", "trust_remote_code")  # these apply to every model in a run
# These settings decide which rows are loaded.
DATA = {"dataset_name", "dataset_config", "completions_file", "unlabeled_dataset_name", "prompt_column"}
DATA |= {"completion_column", "chat", "validation_fraction"}
# An experiment scores all its runs on the same rows in the same way, so no run can override these.
SHARED = DATA | {"unlabeled_fraction", "task", "decodings", "eval_split", "max_eval_rows", "output_dir", "overwrite"}
# These do not affect the trained weights, so they may change when a run is resumed or scored again.
INCIDENTAL = {
    *("output_dir", "overwrite", "start_dir", "merge_adapter", "resume_from_checkpoint", "max_batch_tokens"),
    *("methods", "seeds", "decodings", "eval_split", "max_eval_rows"),
    *("disable_tqdm", "report_to", "logging_steps", "log_completions"),
    *("vllm_server_base_url", "vllm_server_host", "vllm_server_port", "vllm_server_timeout", "vllm_group_port"),
    *("dataset_name", "unlabeled_dataset_name", "rubric"),  # the files' contents are recorded instead
    *("per_device_train_batch_size", "gradient_accumulation_steps"),  # their product is recorded instead
}


def _setting(default: Any, description: str) -> Any:
    return field(default=default, metadata={"help": description})


@dataclass(frozen=True)
class RunSettings:
    """Flags of `induced-reward train` and `compare`, and keys of their YAML files."""

    task: str = _setting("generic", f"Chooses the metrics and the decoding. One of: {', '.join(TASKS)}.")
    method: str = _setting("synced", f"The method that `train` runs. One of: {', '.join(METHODS)}.")
    methods: list[str] | None = _setting(None, "The methods that `compare` runs, or names under `arms` in the YAML.")
    seeds: list[int] | None = _setting(None, "`compare` runs each method once with each of these seeds.")
    after: str | None = _setting(None, "Another method, which trains for the first half of the steps.")
    overwrite: bool = _setting(False, "Replace an earlier run in output_dir. It is kept until this run has finished.")
    merge_adapter: bool = _setting(False, "Also save the adapter merged into its base model, in output_dir/merged.")

    dataset_name: str | None = _setting(None, "A data file, a folder with a file for each split, or a Hub name.")
    dataset_config: str | None = _setting(None, "The configuration of a Hub data set.")
    completions_file: str | None = _setting(None, "A text file with a completion for each line of dataset_name.")
    unlabeled_dataset_name: str | None = _setting(None, "A second data set, which holds the unlabeled prompts.")
    prompt_column: str | None = _setting(None, "The column that holds the prompts, if its name is unusual.")
    completion_column: str | None = _setting(None, "The column that holds the completions, if its name is unusual.")
    chat: bool = _setting(False, "Turn each text prompt into a user's chat message.")
    validation_fraction: float = _setting(
        0.1, "The share of the rows to hold out (at most 2,000), if the data has no validation split."
    )
    unlabeled_fraction: float = _setting(
        0.5, "The share of the pairs to use as prompts only, if the data has no unlabeled prompts."
    )
    max_pairs: int | None = _setting(None, "Use only this many labeled pairs.")
    max_unlabeled: int | None = _setting(None, "Use only this many unlabeled prompts.")
    mix_pairs: bool = _setting(False, "Add a teacher-forcing loss on the pairs to the second stage.")

    teacher_forcing_steps: int | None = _setting(
        None, "Fine-tuning steps in the first stage. Default: two epochs and at least 50 steps, or 0 for a chat model."
    )
    teacher_forcing_learning_rate: float | None = _setting(
        None, "The first stage's learning rate. By default it depends on the model's size."
    )
    teacher_forcing_batch_size: int = _setting(16, "The first stage's batch size on each device.")
    start_dir: str | None = _setting(None, "A folder for the first stage's SFT model, which several runs can share.")

    reward: str = _setting("induced", f"The kind of the main reward. One of: {', '.join(REWARDS)}.")
    reward_model: list[str] | None = _setting(
        None, "A model, a saved reward or a server's address. Several are averaged. Default: the SFT model."
    )
    reward_base_model: str | None = _setting(
        None, "Reward the log-ratio of reward_model to this model. 'start' means the SFT model."
    )
    reward_tokenizer: str | None = _setting(None, "The tokenizer of a served reward model. Default: the model's own.")
    reward_dtype: str | None = _setting(None, "The reward model's dtype, if it differs from the policy's.")
    reward_load_in_4bit: bool = _setting(False, "Quantize the reward model to 4 bits.")
    reward_load_in_8bit: bool = _setting(False, "Quantize the reward model to 8 bits.")
    reward_device_map: str | None = _setting(
        None, "'auto' splits the reward model over the GPUs and offloads the layers that do not fit."
    )
    reward_template: str | None = _setting(None, "The reward model's prompt template. Default: the policy's.")
    question: list[str] | None = _setting(None, "Questions that reward_model answers about each completion.")
    rubric: str | None = _setting(None, "A file of questions for reward_model, with their weights.")
    rubric_column: str | None = _setting(None, "A column that holds each row's own questions for reward_model.")
    answers: str | None = _setting(None, "The judge's words for yes and no, as ja,nein, or a scale, as 1=0,2=0.5,3=1.")
    base_url: str | None = _setting(None, "The OpenAI-compatible API that hosts the judge. The key is OPENAI_API_KEY.")
    hide_prompt: bool = _setting(False, "Show the judge the completion without its prompt.")
    by_sentence: bool = _setting(False, "Ask a hosted judge after each sentence, which takes more requests.")
    routes: Any = _setting(None, "In the YAML file only: the reward, or rewards, for each value of route_column.")
    route_column: str | None = _setting(None, "The column whose value chooses a row's reward from routes.")
    sparse: bool = _setting(False, "Give the main reward as one score at the last token, instead of at every token.")
    reward_reduction: str | None = _setting(None, "How an induced reward turns its tokens' advantages into one score.")
    contrast_weight: float = _setting(0.0, "Subtract this multiple of the completion's reward without its prompt.")
    copy_penalty: float = _setting(0.0, "The penalty for each word that ends an n-gram copied from the prompt.")
    copy_ngram: int = _setting(4, "The length in words of the n-grams that copy_penalty counts.")
    repetition_weight: float = _setting(0.0, "The penalty for each n-gram that the completion repeats.")
    repetition_ngram: int = _setting(3, "The length in words of the n-grams that repetition_weight counts.")
    regression_steps: int = _setting(300, "The number of steps for which the regression reward is trained.")

    decodings: list[str] | None = _setting(
        None, "How the scored outputs are decoded, such as greedy, num_beams=5 or temperature=1."
    )
    eval_split: str | None = _setting(None, "The split to score: validation or test. Default: test, if there is one.")
    max_eval_rows: int | None = _setting(None, "Score only this many rows, from the start of the split.")
    curve_rows: int | None = _setting(
        None, "The validation rows used in each evaluation during training. Default: 500, or fewer in a short run."
    )

    def __post_init__(self) -> None:
        for name in ("methods", "seeds", "reward_model", "question", "decodings"):
            if isinstance(value := getattr(self, name), str | int | PathLike):  # one item stands for a list of one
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
        return any(getattr(self, name) for name in JUDGE_FLAGS)

    def _check_rewards(self) -> None:
        if bool(self.routes) != bool(self.route_column):
            raise ValueError("Give both routes and route_column, or neither.")
        if self.routes:
            names_a_model = self.reward_model or self.reward_base_model or self.asks_a_judge
            if names_a_model or self.reward != "induced" or self.sparse:
                raise ValueError("With routes, set each reward inside its route, and leave out sparse.")
            object.__setattr__(self, "routes", _as_routes(self.routes))
        if self.asks_a_judge:
            if len(self.reward_model or ()) != 1:
                raise ValueError("A judge's settings, such as question, need one reward_model, which is the judge.")
            if self.reward != "induced" or any(getattr(self, name) for name in _NOT_FOR_A_JUDGE):
                raise ValueError(f"A judge cannot be combined with reward, {', '.join(_NOT_FOR_A_JUDGE)}.")
        changes_reward = self.reward != "induced" or self.contrast_weight or self.reward_reduction
        if self.reward_base_model and (len(self.reward_model or ()) > 1 or changes_reward):
            raise ValueError(
                "reward_base_model needs exactly one reward_model, and cannot be combined with reward, "
                "contrast_weight or reward_reduction."
            )
        if self.reward_base_model in (self.reward_model or ["start"]):
            raise ValueError(
                "reward_base_model is the reward model itself, so their ratio would be 1. Name reward_model."
            )


def run_settings(options: Mapping[str, Any]) -> RunSettings:
    return RunSettings(**subset(options, RunSettings))


def field_names(kind: Any) -> set[str]:
    return {field.name for field in fields(kind) if field.init}


def subset(options: Mapping[str, Any], kind: Any) -> Options:
    """The options that a dataclass takes."""
    names = field_names(kind)
    return {name: value for name, value in options.items() if name in names}


def given(options: Mapping[str, Any], *names: str) -> Options:
    """The named options, leaving out those that have no value."""
    return {name: options[name] for name in names if options.get(name) is not None}


def policy_loading(options: Options) -> Options:
    """Arguments of `from_pretrained` for the policy. No other model in a run has a revision."""
    revision = options.get("model_revision")
    return given(options, *LOADING) | ({"revision": revision} if revision else {})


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
