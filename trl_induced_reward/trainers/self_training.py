"""Self-training: the frozen starting model's own outputs, each token with weight 1."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from peft import PeftConfig
from transformers import PreTrainedTokenizerBase, TrainerCallback

from ..models.copies import checksum
from ..models.encoding import Encoder, Tokens
from ..models.language_model import LanguageModel
from ..models.loading import Model, load_model, load_tokenizer
from ..models.sampling import Decoding, derive_seed, sample
from ..rewards.base import fingerprint
from ..rewards.mixture import RewardMixture
from ..storage import PathLike
from .base import Example, TokenTrainer
from .config import TokenTrainerConfig, setting
from .feed import Row
from .lookahead import Lookahead

_BUFFERED_ROWS = 512


@dataclass
class SelfTrainingConfig(TokenTrainerConfig):
    """The shared settings, and how the pseudo-labels are decoded. A batch size counts the labels that are kept."""

    learning_rate: float = setting(1e-4, "The peak learning rate.")
    pseudo_labels: str = setting("greedy", "'greedy', 'beam' or 'sample'.")
    labeler_name_or_path: str | None = setting(None, "A model to write the labels in place of the starting model.")
    num_beams: int = setting(5, "Beams for 'beam'.")
    temperature: float = setting(1.0, "Temperature for 'sample'.")
    top_k: int | None = setting(0, "Sample from this many likeliest tokens. 0 or None: all.")
    top_p: float = setting(1.0, "Sample from the likeliest tokens of this total probability.")
    best_of: int = setting(1, "Draw this many samples and keep the one that `reward_funcs` likes best.")
    reward_weights: list[float] | None = setting(None, "A weight for each reward.")

    def _check(self) -> None:
        super()._check()
        self._choose("pseudo_labels", "greedy", "beam", "sample")
        self._require("at least 1", lambda x: x >= 1, "best_of")
        if self.best_of > 1 and self.pseudo_labels != "sample":
            raise ValueError("best_of needs pseudo_labels='sample': other decodings give the same label every time.")
        self._decoding()

    def _decoding(self) -> Decoding:
        if self.pseudo_labels == "sample":
            return Decoding(self.max_completion_length, self.temperature, self.top_k or 0, self.top_p)
        return Decoding(self.max_completion_length, num_beams=self.num_beams if self.pseudo_labels == "beam" else 1)


class SelfTrainingTrainer(TokenTrainer):
    """Teacher forcing on what the starting model writes for unlabeled prompts. Mix in pairs with `labeled_dataset`.

    Args:
        reward_funcs: One reward or a list, which chooses among `best_of` samples.
    """

    config_class = SelfTrainingConfig
    _columns = ("prompt",)
    _name = "Self-training"
    _tag_names = ["trl", "self-training"]  # noqa: RUF012

    def __init__(
        self,
        model: Model | PathLike,
        args: SelfTrainingConfig | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        peft_config: PeftConfig | None = None,
        callbacks: list[TrainerCallback] | None = None,
        *,
        reward_funcs: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, args, train_dataset, eval_dataset, processing_class, peft_config, callbacks, **kwargs)
        if (self.args.best_of > 1) != (reward_funcs is not None):
            raise ValueError("reward_funcs and a best_of above 1 go together.")
        self._labeler = self._load_labeler() if self.args.labeler_name_or_path else self._frozen()
        self._rewards = reward_funcs and RewardMixture(reward_funcs, self.args.reward_weights, self._labeler.encoder)
        window = max(_BUFFERED_ROWS // (self._own_size * self.args.best_of), 1)
        self._labels = Lookahead(self._prepare, window, period=None)

    def _load_labeler(self) -> LanguageModel:
        args, name = self.args, self.args.labeler_name_or_path
        module = load_model(name, dtype=args.frozen_dtype or "float32").to(args.device).eval()
        encoder = Encoder(module, load_tokenizer(name), args.template, args.system_prompt, args.max_length)
        if not encoder.shares_vocabulary(self._policy.encoder):
            raise ValueError(f"{name} has another vocabulary than the policy. Use teacher forcing on its text instead.")
        return LanguageModel(module, encoder, self._policy.autocast)

    def _examples(self, step: int) -> list[Example]:
        return self._labels.get(step, self.state.max_steps)

    def _prepare(self, steps: range) -> Callable[[], list[list[Example]]]:
        places = range(self._step_size)[self._own]
        rows = [row for step in steps for row in self._feed.rows(step)[self._own] for _ in range(self.args.best_of)]
        seeds = [derive_seed(self.args.seed, s, i, n) for s in steps for i in places for n in range(self.args.best_of)]
        return partial(self._label, rows, seeds)

    def _label(self, rows: list[Row], seeds: list[int]) -> list[list[Example]]:
        decoding, best_of = self.args._decoding(), self.args.best_of
        prompts = [self._policy.encoder.prompt(row["prompt"], row, decoding.max_new_tokens) for row in rows]
        asked = [self._labeler.encoder.prompt(row["prompt"], row, decoding.max_new_tokens) for row in rows]
        labels = [drawn.ids for drawn in sample(self._labeler, asked, decoding, seeds)]
        scores = [0.0] * len(rows)
        if self._rewards:
            scores = [self._rewards.total(paid) for paid in self._rewards(rows, labels, trainer_state=self.state)]
        best = [max(range(first, first + best_of), key=scores.__getitem__) for first in range(0, len(rows), best_of)]
        self._meter.add("completions/mean_length", [len(labels[i]) for i in best])
        examples = [Example(Tokens(prompts[i], labels[i]), torch.ones(len(labels[i]))) for i in best]
        return [examples[first : first + self._own_size] for first in range(0, len(examples), self._own_size)]

    def _end_run(self) -> None:
        self._labels.clear()

    def _run_identity(self) -> dict[str, Any]:
        rewards = [fingerprint(reward) for reward in self._rewards.rewards] if self._rewards else []
        return super()._run_identity() | {"starting model": checksum(self._labeler.module), "reward": rewards}
