"""The reward that `InducedRewardTrainer` makes: classifiers that tell the demonstrations from other completions."""

import hashlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from accelerate.utils import gather_object
from safetensors.torch import load_file, save, save_file
from torch import Tensor

from ...compute.inference import map_over_ranks, on_every_process
from ...compute.language_model import LanguageModel, frozen_model
from ...models.loading import load_frozen, load_tokenizer
from ...models.saving import restore_buffers
from ...protocols import Rollout, Scorer, Signals, Span, Text
from ...text.messages import answer
from ...text.views import TemplateView
from ..adapters.alignment import align
from ..adapters.calling import keywords, token_spans
from ..base import Reward
from ..model_reward import ModelReward
from ..scoring import Scoring
from ..teacher.scored import ScoredCompletion
from .classifier import Classifier, fit_classifier
from .features import NO_MARK, Features, Reading, read
from .ratio import refuse_single_model_settings

logger = logging.getLogger(__name__)

_STYLE_RIDGE, _RELEVANCE_RIDGE = 0.02, 0.002
_STYLE_SPREAD = 3.0  # In log-odds. Without it, an attribute that many samples already have would count for little.
_BENEFIT_OF_DOUBT = 1.0  # In log-odds. Most completions suit their prompts and are not stock replies.
_MOST_KEPT = 512  # demonstrations whose features are kept for refitting
_RECENT_SAMPLES, _FEWEST_RECENT = 256, 32
_LEAST_OCCURRENCES = 3  # Rarer marks are not saved: they teach nothing, and would reveal the demonstrations' text.
_FILE, _MODEL_FOLDER = "classifiers.safetensors", "base"  # the top folder holds the fine-tuned model


class DemonstrationReward(ModelReward):
    """Scores a completion with the sum of its classifiers' `log σ(logit)`. Training a policy never changes it.

    Args:
        model: The model from before fine-tuning, whose hidden states the classifiers read.
        classifiers: "style", "relevance", "variety" and, if there were preference pairs, "preference".
        demonstrations: The demonstrations' features, which an RL run compares with its own samples.
        view: The template, system prompt, chat settings and length limit with which the model reads a row.
    """

    def __init__(
        self,
        model: LanguageModel,
        classifiers: Mapping[str, Classifier],
        demonstrations: Features,
        view: dict[str, Any],
        device: Any = None,
    ) -> None:
        self.template, self.system_prompt, self._view = view["template"], view["system_prompt"], view
        chat = self._read_chat_with(view["chat_template_kwargs"], view["tools"])
        super().__init__("fitted", model.with_view(TemplateView(self.template, self.system_prompt), chat), device)
        self.classifiers, self.demonstrations = dict(classifiers), demonstrations

    def score(self, prompts: Sequence[Text], completions: Sequence[Text], **columns: Any) -> list[ScoredCompletion]:
        """Each token gets the change that it makes to the score."""
        rows, located = self._encode(prompts, completions, columns, locate=True)
        readings = read(self._placed(), [(row, tokens) for row, (tokens, _) in zip(rows, located, strict=True)])
        tokenizer, results = self._model.encoder.tokenizer, []
        for reading, ((_, ids), spans), completion in zip(readings, located, completions, strict=True):
            credits = running_score(self.classifiers, reading).diff().tolist()
            scored = ScoredCompletion(
                credits=credits,
                spans=spans,
                token_ids=list(ids),
                tokens=tokenizer.convert_ids_to_tokens(list(ids)),
                rewards=credits,
                advantages=credits,
                first_choices=tokenizer.batch_decode([[token] for token in ids]),  # there is no other choice
                text=answer(completion),
            )
            results.append(scored)
        return results

    def read_rollouts(
        self, rollouts: Sequence[Rollout], gains: bool, max_batch_tokens: int | None
    ) -> Iterator[tuple[Reading, list[Span]]]:
        columns = keywords(rollouts)
        rows, located = self._encode(columns.pop("prompts"), columns.pop("completions"), columns, locate=True)
        examples = [(row, tokens) for row, (tokens, _) in zip(rows, located, strict=True)]
        readings = read(self._placed(), examples, gains, max_batch_tokens)
        return zip(readings, (spans for _, spans in located), strict=True)

    def as_scorer(self, name: str, scoring: Scoring) -> Scorer:
        self._place(scoring)
        if scoring.policy and self._model.is_copy_of(scoring.policy):
            logger.warning(
                "The policy is the model from before fine-tuning, so it may never sample text like the demonstrations. "
                "Start from the fine-tuned model, which is in the folder that InducedRewardTrainer saved."
            )
        return RefittingScorer(self, name, scoring)

    def _tensors(self) -> dict[str, Tensor]:
        return _flattened({**self.classifiers, "demonstrations": self.demonstrations})

    def _checksums(self) -> Sequence[str]:
        return [*super()._checksums(), hashlib.blake2b(save(self._tensors()), digest_size=4).hexdigest()]

    def _settings(self) -> dict[str, Any]:
        return {"view": self._view}

    def _save_weights(self, folder: Path) -> None:
        super()._save_weights(folder / _MODEL_FOLDER)
        save_file(self._tensors(), folder / _FILE)

    @classmethod
    def _restore(cls, folder: Path, parts: list[Reward], settings: dict[str, Any], **kwargs: Any) -> Reward:
        refuse_single_model_settings(kwargs)
        view = {name: kwargs.pop(name, value) for name, value in settings["view"].items()}
        device, dtype = kwargs.pop("device", None), kwargs.pop("dtype", None) or "auto"
        module = load_frozen(folder / _MODEL_FOLDER, device, wait=True, dtype=dtype, **kwargs)
        restore_buffers(module, folder / _MODEL_FOLDER)
        model = frozen_model(module, load_tokenizer(folder / _MODEL_FOLDER, **kwargs), max_length=view["max_length"])
        records = _nested(load_file(folder / _FILE))
        demonstrations = Features(**records.pop("demonstrations"))
        return cls(model, {name: Classifier(**records[name]) for name in records}, demonstrations, view, device)


def running_score(classifiers: Mapping[str, Classifier], reading: Reading) -> Tensor:
    """The score before the first token and after each token. `log σ` levels off, so exaggerating earns little."""
    total = torch.zeros(len(reading.states) + 1, dtype=torch.float64)
    for name in sorted(classifiers):
        total += F.logsigmoid(classifiers[name].running_logits(reading))
    return total


def local_credits(classifiers: Mapping[str, Classifier], reading: Reading) -> Tensor:
    """Each token's reward in RL: what it adds to the logits through the mean hidden state, times the slope of `log σ`.

    The rest of the score goes to the whole completion. Rewarding single tokens for marks makes replies alike.
    """
    total = torch.zeros(len(reading.states), dtype=torch.float64)
    for _, classifier in sorted(classifiers.items()):
        total += torch.sigmoid(-classifier.running_logits(reading)[-1]) * classifier.mean_shares(reading)
    return total


def fit_classifiers(
    demonstrations: Features, others: Features, mismatched: Features, pairs: Features | None
) -> dict[str, Classifier]:
    """`mismatched` has the first demonstrations with the wrong prompts. In `pairs`, chosen and rejected alternate."""
    relevance = fit_classifier(demonstrations.select(slice(len(mismatched.gains))), mismatched, _RELEVANCE_RIDGE)
    classifiers = {
        "style": fit_classifier(_without_gains(demonstrations), others, _STYLE_RIDGE, _STYLE_SPREAD),
        "relevance": relevance._replace(bias=relevance.bias + _BENEFIT_OF_DOUBT),
    }
    if pairs:
        classifiers["preference"] = fit_classifier(pairs.select(slice(0, None, 2)), pairs.select(slice(1, None, 2)))
    return classifiers


def with_variety(reward: DemonstrationReward, greedy: Features) -> DemonstrationReward:
    """The reward with one more classifier, which penalises stock replies like the fine-tuned model's `greedy` outputs.

    Samples are more erratic than people's texts, so a classifier trained on samples alone prefers the blandest reply.
    """
    [variety] = map_over_ranks(1, lambda _: [fit_classifier(reward.demonstrations, greedy)])
    classifiers = reward.classifiers | {"variety": variety._replace(bias=variety.bias + _BENEFIT_OF_DOUBT)}
    return DemonstrationReward(reward._model, classifiers, reward.demonstrations, reward._view)


def kept_for_refitting(demonstrations: Features) -> Features:
    kept = _without_gains(demonstrations.select(slice(_MOST_KEPT)))
    marks, counts = kept.marks.unique(return_counts=True)
    common = kept.marks.where(torch.isin(kept.marks, marks[counts >= _LEAST_OCCURRENCES]), NO_MARK)
    return Features.joined([kept._replace(marks=common.sort(1).values)])


class RefittingScorer(Scorer):
    """Adds a classifier that tells the demonstrations from the policy's recent samples, and refits it at each sync.

    It penalises whatever the policy overdoes. The logged scores leave it out, so they can be compared across steps.
    """

    kinds = frozenset({"fitted"})

    def __init__(self, reward: DemonstrationReward, name: str, scoring: Scoring) -> None:
        self._reward, self._name, self._scoring = reward, name, scoring
        self._recent: Features | None = None
        self._fitted: dict[str, Classifier] = {}

    def signals(self, rollouts: Sequence[Rollout]) -> Signals:
        scores, refitted, local = torch.zeros(3, len(rollouts), dtype=torch.float64)
        readings, sampled = self._reward.read_rollouts(rollouts, True, self._scoring.max_batch_tokens), []
        for i, (rollout, (reading, spans)) in enumerate(zip(rollouts, readings, strict=True)):
            scores[i] = running_score(self._reward.classifiers, reading).diff().sum()
            refitted[i] = running_score(self._fitted, reading)[-1]
            credits = local_credits(self._reward.classifiers | self._fitted, reading)
            local[i] = credits.sum()
            sampled += align(credits.tolist(), spans, token_spans(self._scoring.encoder, rollout))
        return Signals(
            scores=scores,
            scalars=(scores + refitted - local).float(),
            sampled=torch.tensor(sampled),
            metrics=((f"rewards/{self._name}/refitted", refitted.tolist()),),
        )

    def on_sync(self, rollouts: Sequence[Rollout]) -> None:
        def own_features() -> list[Features]:
            if not rollouts:  # Under a RoutedReward, all of this process's rows may have taken other routes.
                return []
            with self._scoring.precision(self._scoring.device):
                readings = self._reward.read_rollouts(rollouts[:_RECENT_SAMPLES], False, self._scoring.max_batch_tokens)
                return [reading.summary() for reading, _ in readings]

        if not (new := gather_object(on_every_process(own_features))):
            return
        recent = Features.joined([self._recent, *new] if self._recent else new)
        self._recent = recent = recent.select(slice(-_RECENT_SAMPLES, None))
        if len(recent.states) >= _FEWEST_RECENT:  # one process fits, so that all get exactly the same weights
            [self._fitted["recent"]] = map_over_ranks(
                1, lambda _: [fit_classifier(self._reward.demonstrations, recent)]
            )

    def state_dict(self) -> dict[str, Tensor]:
        return _flattened({**self._fitted, "samples": self._recent}) if self._recent else {}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        records = _nested(state)
        self._recent = Features(**records.pop("samples")) if records else None
        self._fitted = {name: Classifier(**fields) for name, fields in records.items()}


def _without_gains(features: Features) -> Features:
    """A model's samples follow from their prompts more than people's texts do, and must not be penalised for it."""
    return features._replace(gains=torch.zeros_like(features.gains))


def _flattened(records: Mapping[str, Any]) -> dict[str, Tensor]:
    return {f"{name}.{field}": x.clone() for name, record in records.items() for field, x in record._asdict().items()}


def _nested(tensors: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    records: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        name, field = key.split(".")
        records.setdefault(name, {})[field] = tensor
    return records
