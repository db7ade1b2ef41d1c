"""Self-training: the frozen initial policy's own outputs, each token with weight 1."""

from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from peft import PeftConfig
from transformers import PreTrainedTokenizerBase, TrainerCallback

from ..compute.language_model import LanguageModel, frozen_model
from ..compute.sampling import derive_seed, sample
from ..models.loading import Model, load_model, load_tokenizer
from ..protocols import Decoding, Rollout, Row, Tokens
from ..rewards.mixture import RewardMixture
from ..rewards.scoring import Scoring
from ..storage.files import PathLike
from ..text.vocabularies import SharedVocabulary
from .base import Example
from .config import GuardedConfig, setting
from .core.guarded import GuardedTrainer
from .core.lookahead import Lookahead
from .core.rollouts import RolloutSource

_BUFFERED_ROWS = 512


@dataclass
class SelfTrainingConfig(GuardedConfig):
    """The shared settings, and how the pseudo-labels are decoded. A batch size counts the labels that are kept."""

    learning_rate: float = setting(1e-4, "The peak learning rate.")
    pseudo_labels: str = setting("greedy", "'greedy', 'beam' or 'sample'.")
    labeler_name_or_path: str | None = setting(None, "A model to write the labels in place of the initial policy.")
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
        _ = self.decoding

    @property
    def decoding(self) -> Decoding:
        if self.pseudo_labels == "sample":
            return Decoding(self.max_completion_length, self.temperature, self.top_k or 0, self.top_p)
        return Decoding(self.max_completion_length, num_beams=self.num_beams if self.pseudo_labels == "beam" else 1)


class SelfTrainingTrainer(GuardedTrainer):
    """Teacher forcing on what the initial policy writes for unlabeled prompts. Mix in pairs with `labeled_dataset`.

    Args:
        reward_funcs: One reward or a list, which chooses among `best_of` samples.
    """

    config_class = SelfTrainingConfig
    _columns = ("prompt",)
    _remedy = "Train for fewer steps, mix in a labeled_dataset, or name a better labeler_name_or_path"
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
        labeler = self._load_labeler() if self.args.labeler_name_or_path else self._policy.frozen()
        self._vocabulary = SharedVocabulary.of(self._policy.encoder, labeler.encoder)
        scoring = Scoring(labeler.encoder, self.args.device, self.args.device, ranks=True)
        rewards = None if reward_funcs is None else RewardMixture(reward_funcs, self.args.reward_weights, scoring)
        ahead: Any = Lookahead(max(_BUFFERED_ROWS // (len(self.args.own_places) * self.args.best_of), 1))
        self._source: RolloutSource = RolloutSource(
            self._requests,
            partial(sample, labeler),
            self.args.decoding,
            labeler.encoder,
            rewards,
            ahead,
            self._policy.make_whole if self._policy.lends_base else None,
        )
        self._identity |= {
            "starting model": labeler.checksum,
            "reward": rewards.fingerprints if rewards else [],
            "reward's settings": rewards.details if rewards else [],
        }
        self.args.adapt(**self._cheap_probes())
        self._watch(teacher=labeler if self.args.labeler_name_or_path else None)

    def _load_labeler(self) -> LanguageModel:
        args, name = self.args, self.args.labeler_name_or_path
        module = load_model(name, dtype=args.frozen_dtype or "float32").to(args.device)
        labeler = frozen_model(module, load_tokenizer(name), max_length=args.max_length)
        labeler = labeler.with_view(self._policy.encoder.view, args.chat_settings)
        labeler.autocast = self._policy.model.autocast
        return labeler

    def _requests(self, step: int) -> list[tuple[Row, int]]:
        rows, args = self._feed.rows(step), self.args
        return [(rows[i], derive_seed(args.seed, step, i, n)) for i in args.own_places for n in range(args.best_of)]

    def _examples(self, step: int) -> list[Example]:
        scored, best_of, examples = self._source.get(self.state, self._feed.steps_per_epoch), self.args.best_of, []
        scores = scored.scores.get("reward", [0.0] * len(scored.rollouts))
        for first in range(0, len(scores), best_of):
            best = scored.rollouts[max(range(first, first + best_of), key=scores.__getitem__)]
            label = self._label(best)
            examples.append(Example(label, torch.ones(len(label.completion))))
        self._meter.add([*scored.columns(), ("completions/length", [example.units for example in examples])])
        return examples

    def _label(self, sample: Rollout) -> Tokens:
        policy = self._policy.encoder
        if self._vocabulary is None:
            return policy.located_pair(sample.row, sample.text, stop=not sample.truncated)[0]
        ids = self._vocabulary.read(sample.row, sample.tokens.completion, self._policy.model.config.vocab_size)
        return Tokens(policy.prompt(sample.row, self.args.max_completion_length), ids)

    def _running(self) -> AbstractContextManager[Any]:
        return closing(self._source)
