"""Self-training: fine-tuning on the outputs of the frozen initial policy."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from peft import PeftConfig
from transformers import PreTrainedTokenizerBase, TrainerCallback

from ..compute.language_model import LanguageModel, frozen_model
from ..compute.sampling import derive_seed, sample
from ..models.loading import Model, load_frozen, load_tokenizer
from ..protocols import Decoding, Rollout, Row, Signals
from ..rewards.mixture import RewardMixture
from ..rewards.scoring import Scoring
from ..rollouts.batch import Batch
from ..rollouts.buffer import RolloutBuffer
from ..rollouts.teacher import retokenised
from ..storage.files import PathLike
from ..text.vocabularies import SharedVocabulary
from .base import TokenTrainer
from .config import GuardedConfig, setting

_BUFFERED_ROWS = 512


@dataclass
class SelfTrainingConfig(GuardedConfig):
    """The shared settings, and how the pseudo-labels are decoded. A batch size counts the labels that are kept."""

    pseudo_labels: str = setting("greedy", "How the labels are decoded: 'greedy', 'beam' or 'sample'.")
    labeler_name_or_path: str | None = setting(None, "A model to write the labels in place of the initial policy.")
    num_beams: int = setting(5, "The number of beams for 'beam'.")
    temperature: float = setting(1.0, "The temperature for 'sample'.")
    top_k: int | None = setting(0, "Sample from this many of the likeliest tokens. 0 or None samples from all of them.")
    top_p: float = setting(1.0, "Sample from the likeliest tokens that together have this probability.")
    best_of: int = setting(1, "Draw this many samples, and keep the one that `reward_funcs` scores highest.")
    reward_weights: list[float] | None = setting(None, "A weight for each reward.")

    def check(self) -> None:
        super().check()
        self._choose("pseudo_labels", "greedy", "beam", "sample")
        self._require("at least 1", lambda x: x >= 1, "best_of")
        if self.best_of > 1 and self.pseudo_labels != "sample":
            raise ValueError("best_of needs pseudo_labels='sample': other decodings give the same label every time.")
        _ = self.decoding

    @property
    def decoding(self) -> Decoding:
        if self.pseudo_labels == "sample":
            return Decoding(self.max_completion_length or 1, self.temperature, self.top_k or 0, self.top_p)
        return Decoding(
            self.max_completion_length or 1, num_beams=self.num_beams if self.pseudo_labels == "beam" else 1
        )


class SelfTrainingTrainer(TokenTrainer):
    """Teacher forcing on what the initial policy writes for unlabeled prompts. Mix in pairs with `labeled_dataset`.

    Args:
        reward_funcs: One reward or a list, which chooses among `best_of` samples.
    """

    config_class = SelfTrainingConfig
    buffer: RolloutBuffer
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
            raise ValueError("reward_funcs and a best_of above 1 go together. Give both, or neither.")
        args = self.args
        self._labeler = labeler = self._load_labeler() if args.labeler_name_or_path else self._policy.frozen()
        self._vocabulary = SharedVocabulary.of(self._policy.encoder, labeler.encoder)
        scoring = Scoring(labeler.encoder, args.device, args.device, ranks=True, max_batch_tokens=args.max_batch_tokens)
        self.rewards = None if reward_funcs is None else RewardMixture(reward_funcs, args.reward_weights, scoring)
        self._identity |= {
            "starting model": labeler.checksum,
            "reward": self.rewards.fingerprints if self.rewards else [],
        }
        self._configure()

    def collect(self, step: int) -> Batch:
        rollouts = self.buffer.rollouts(self.state, range(self.state.max_steps))
        if self.rewards:
            rollouts = self._best(rollouts, self.rewards, self.buffer.signals(step))
        batch = Batch.for_likelihood(
            [
                retokenised(self._policy.model, self._vocabulary, self._labeler.encoder, r.row, r.tokens.completion)
                for r in rollouts
            ]
        )
        self._meter.add({"completions/length": batch.lengths})
        self._meter.add({"completions/clipped_ratio": [rollout.truncated for rollout in rollouts]})
        return batch

    def _best(self, rollouts: list[Rollout], rewards: RewardMixture, signals: dict[str, Signals]) -> list[Rollout]:
        """Each prompt's best sample. A sample that a reward does not judge gets the mean of the judged samples."""
        self._meter.add(rewards.columns(signals, rollouts))
        totals = torch.zeros(len(rollouts), dtype=torch.float64).view(-1, self.args.best_of)
        for term in rewards.terms:
            if (scores := signals[term.key].scores) is not None:
                groups = scores.double().view_as(totals)
                totals += rewards.weight_of(term) * (groups - groups.nanmean(-1, keepdim=True)).nan_to_num()
        return [rollouts[group * self.args.best_of + best] for group, best in enumerate(totals.argmax(-1).tolist())]

    def _build(self) -> None:
        args, policy = self.args, self._policy
        if self.rewards and args.should_log:
            self.rewards.announce(self._planned_steps * args.completions_per_step * args.best_of)
        steps = max(_BUFFERED_ROWS // (len(args.own_places) * args.best_of), 1)
        self.buffer = RolloutBuffer(
            self._requests,
            partial(sample, self._labeler),
            self.rewards.signals if self.rewards else lambda _: {},
            args.decoding,
            self._labeler.encoder,
            sampled_steps=steps,
            scored_steps=steps,
            before_work=lambda: policy.gather_base() if policy.copies_need_base else None,
            steps_per_epoch=self._feed.steps_per_epoch,
        )
        self._watch(teachers=(lambda _: [self._labeler]) if args.labeler_name_or_path else None)

    def _load_labeler(self) -> LanguageModel:
        args, name = self.args, self.args.labeler_name_or_path
        module = load_frozen(name, args.device, **({"dtype": args.frozen_dtype} if args.frozen_dtype else {}))
        labeler = frozen_model(module, load_tokenizer(name), max_length=args.max_length)
        labeler = labeler.with_view(self._policy.encoder.view, args.chat_settings)
        labeler.autocast = self._policy.model.autocast
        return labeler

    def _requests(self, step: int) -> list[tuple[Row, int]]:
        rows, args = self._feed.rows(step), self.args
        return [(rows[i], derive_seed(args.seed, step, i, n)) for i in args.own_places for n in range(args.best_of)]
