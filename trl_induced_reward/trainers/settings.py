"""Chooses the default settings that depend on the run. docs/defaults.md has the reasons."""

import copy
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from ..protocols import Row
from ..text.encoding import Encoder

TRL_COMPLETION_LENGTH = 512
_LEAST_COMPLETION_LENGTH, _REFERENCES_TOKENISED = 64, 16
_LARGEST_TUNED_MODEL = 250e6  # parameters. Larger models get a lower learning rate
_PERIODS_IN_A_RUN = 4
_SCORE_BETA = 0.06
_RATIO_BETA = 0.5  # for each unit of a ratio's weight. The best policy is then initial × (tuned / base)²


class Preset(NamedTuple):
    rewards: str
    divergence: str
    discount: float
    num_generations: int
    longest_period: int
    teacher_temperature: float = 0.5  # the default entropy_coef, for each unit of the language models' weight
    whole_output: bool = False
    target_length: str = "none"
    probe_steps: int = 20


DISTILLATION = Preset("a teacher", "symmetric_kl", 0.1, 1, 32)
DISTILLATION_WITH_SCORE = Preset("a language model and a score", "forward_kl", 0.1, 1, 8)
# The likeliest whole output tends to be too short. So this preset holds the initial length, and measures it often.
OWN_REWARD = Preset(
    "the policy's own reward", "reverse_kl", 0.8, 4, 20, 0.3, whole_output=True, target_length="start", probe_steps=10
)
SCORE = Preset("a score", "reverse_kl", 0.95, 8, 4)
PRESETS = (DISTILLATION, DISTILLATION_WITH_SCORE, OWN_REWARD, SCORE)


@dataclass(frozen=True)
class RunFacts:
    """The facts about a run that its defaults depend on."""

    rows: int | None = None  # of the training data, unless it is a stream
    parameters: int = 0
    has_adapter: bool = False
    is_t5: bool = False
    completion_limit: int = TRL_COMPLETION_LENGTH
    kinds: frozenset[str] = frozenset()  # of the rewards
    likelihood_weight: float = 0.0  # the largest total weight of the language models on any row
    penalised_ratio_weights: tuple[float, ...] = ()  # one for each set of terms that needs a KL penalty; 0 for scores

    @property
    def preset(self) -> Preset:
        if not self.kinds & {"teacher", "own"}:
            return SCORE
        if self.kinds - {"teacher", "own"}:
            return DISTILLATION_WITH_SCORE
        return DISTILLATION if "teacher" in self.kinds else OWN_REWARD

    @property
    def beta(self) -> float:
        return max((_RATIO_BETA * weight or _SCORE_BETA for weight in self.penalised_ratio_weights), default=0.0)


@dataclass(frozen=True)
class Settings:
    """What a run trains with. A setting that its trainer lacks has the value that turns it off."""

    learning_rate: float
    max_completion_length: int
    num_train_epochs: float
    num_generations: int = 1
    sync_steps: int = 0
    min_effective_sample_size: float = 0.0
    divergence: str = "reverse_kl"
    entropy_coef: float = 0.0
    discount: float = 1.0
    beta: float = 0.0
    target_kl: float = 0.0
    verifier_likelihood: bool = False
    score_objective: str = "mean"
    whole_output: bool = False
    teacher_rows: bool = False
    target_length: str = "none"
    collapse_guard: str = "off"
    probe_steps: int = 20
    probe_size: int = 48

    def of(self, config: Any) -> dict[str, Any]:
        """The settings that this kind of config has."""
        return {f.name: getattr(self, f.name) for f in fields(self) if hasattr(config, f.name)}


def resolve(config: Any, facts: RunFacts, stored: Mapping[str, Any] | None = None) -> Settings:
    """Take each setting from the config if it is given there, else from the checkpoint, else from the defaults."""
    names = [f.name for f in fields(Settings) if hasattr(config, f.name)]
    known = {name: value for name, value in (stored or {}).items() if name in names}
    if getattr(config, "target_kl", None) and known.get("beta") == 0:  # the checkpoint's run had no KL penalty
        del known["beta"]
    known |= {name: value for name in names if (value := getattr(config, name)) is not None}
    preset, reinforces = facts.preset, "divergence" in names

    group = math.gcd(preset.num_generations, config.completions_per_step)  # a prompt's samples must fit in the step
    samples = known.get("num_generations", group) if reinforces else 1
    steps_per_epoch = math.ceil((facts.rows or 1) * samples / config.completions_per_step)
    epochs = known.get("num_train_epochs", max(math.ceil(config.least_steps / steps_per_epoch), config.least_epochs))
    steps = config.max_steps if config.max_steps > 0 else math.ceil(epochs * steps_per_epoch)
    defaults: dict[str, Any] = {
        "learning_rate": learning_rate(config, facts),
        "max_completion_length": facts.completion_limit,
        "num_train_epochs": epochs,
        "collapse_guard": "auto",
    }
    if reinforces:
        temperature = (stored or {}).get("teacher_temperature", preset.teacher_temperature)
        period = max(math.ceil(steps / _PERIODS_IN_A_RUN), min(2, steps - 1), 1)
        defaults |= preset._asdict() | {
            "num_generations": group,
            "sync_steps": min(period, preset.longest_period),
            "min_effective_sample_size": 0.3,
            "entropy_coef": facts.likelihood_weight * temperature,
            "teacher_rows": "teacher" in facts.kinds,
            "verifier_likelihood": facts.kinds >= {"teacher", "verifier"},
            "score_objective": "log_mean" if config.baseline == "centred" else "mean",
            "beta": facts.beta or (_SCORE_BETA if known.get("target_kl") else 0.0),
        }
        if known.get("beta") == 0:  # this also turns off a checkpoint's target_kl
            known["target_kl"] = 0.0
    else:  # without samples, the guard decodes greedy outputs about eight times in a run
        defaults["probe_size"] = min(max(steps * config.completions_per_step // 16, 16), 48)
        defaults["probe_steps"] = min(max(steps // 8, 20), 100)
    return Settings(**{name: value for name, value in defaults.items() if name in names} | known)


def learning_rate(config: Any, facts: RunFacts) -> float:
    """The rate tuned on small models, for all weights or for an adapter, lowered for a large model."""
    share = min(_LARGEST_TUNED_MODEL / max(facts.parameters, 1), 1.0)
    whole, adapter = config.learning_rates
    rate = adapter * share ** (1 / 3) if facts.has_adapter else whole * share * (config.t5_factor if facts.is_t5 else 1)
    return float(f"{rate:.1e}")


def completion_limit(encoder: Encoder, rows: Iterable[Row]) -> int:
    """1.5 times the longest reference, or TRL's limit if there is none. Half of the context is left for prompts."""
    room = encoder.max_length - len(encoder.decoder_prefix) if encoder.is_encoder_decoder else encoder.max_length // 2
    labeled = sorted((row for row in rows if row.get("completion")), key=lambda row: -len(str(row["completion"])))
    if not labeled:
        return min(TRL_COMPLETION_LENGTH, room)
    encoder = copy.copy(encoder)
    encoder.truncated_prompts = 1  # the run itself reports the prompts that it cuts
    try:
        longest = max(len(encoder.pair(row, row["completion"]).completion) for row in labeled[:_REFERENCES_TOKENISED])
    except ValueError:  # a reference is too long for the model, so use all the room
        return room
    return min(max(math.ceil(1.5 * longest), _LEAST_COMPLETION_LENGTH), max(room, longest))
