"""`InducedRewardModel`, which turns a language model's logits into a reward for each token."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from transformers import PreTrainedTokenizerBase

from .functional import induced_rewards
from .models.interface import LocalOrServedModel
from .models.loading import Model, find_file, require_folder
from .models.server import is_url
from .protocols import Row, Scorer, Text, Tokens, TokenStatistics, View
from .rewards.base import REWARD_FILE, Reward
from .rewards.model_reward import ModelReward, open_frozen
from .rewards.scoring import Scoring
from .rewards.teacher.bridged_scorer import BridgedScorer
from .rewards.teacher.information import informative_credits, prompt_gains
from .rewards.teacher.reductions import Reduction, check_reduction, credits_of
from .rewards.teacher.scored import ScoredCompletion
from .rewards.teacher.scorer import AlignedScorer, InducedScorer
from .storage.files import PathLike
from .storage.formats import read_record
from .text.messages import answer
from .text.tool_calls import shared_vocabulary
from .text.views import TemplateView
from .text.vocabularies import SharedVocabulary

_PROMPT_SETTINGS = ("template", "system_prompt", "chat_template_kwargs", "tools", "max_length")
_OWN_ARGUMENTS = ("value", "reduction", "discount", "max_batch_tokens", *_PROMPT_SETTINGS)


class InducedRewardModel(ModelReward):
    """Rewards each token by how a frozen language model rates it. It also works as a TRL reward function.

    Args:
        model: A causal, encoder-decoder or PEFT model, or its name or folder. A model object is copied, so training
            it later does not change the reward. To pass loading arguments, use `from_pretrained`.
        tokenizer: The model's tokenizer. By default, the one saved with the model.
        value: What is subtracted from a token's logit to give its advantage. `"max"` is the largest logit, as in
            Hao (2023). `"logsumexp"` makes each advantage a log-probability.
        template: The reward's own prompt template, such as `"Translate: {prompt}"`. It may name other columns.
        system_prompt: A system message in place of the prompt's own. It may name columns too.
        reduction: How tokens become one score: `"informative"`, `"balanced"`, `"sum"`, `"mean"`, `"discounted"`, or
            a function of a completion's advantages (a tensor). The synced trainer reads the advantages themselves.
        discount: The factor of the `"discounted"` sum.
        max_length: The most tokens that a row may have, if fewer than the model's own limit.
        max_batch_tokens: The most tokens in one forward pass. By default, up to 1,536 on a CPU and 16,384 on a GPU.
        device: Where to compute. By default, the device of the process that calls it.
        view: A function from a row to the text or messages that the model reads, in place of the two templates.
        chat_template_kwargs: For the chat template, such as `{"enable_thinking": False}`. By default the policy's.
        tools: Functions or their JSON schemas, for the chat template. By default the policy's.
    """

    def __init__(
        self,
        model: Model | PathLike,
        tokenizer: PreTrainedTokenizerBase | None = None,
        value: Literal["max", "logsumexp"] = "max",
        template: str | None = None,
        system_prompt: str | None = None,
        reduction: Reduction = "informative",
        *,
        discount: float = 0.9,
        max_length: int | None = None,
        max_batch_tokens: int | None = None,
        device: str | torch.device | None = None,
        view: View | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        tools: Sequence[Any] | None = None,
    ) -> None:
        if value not in ("max", "logsumexp"):
            raise ValueError(f"value must be 'max' or 'logsumexp', not {value!r}.")
        check_reduction(reduction, discount)
        self.value, self.reduction, self.discount = value, reduction, discount
        self.max_length, self.max_batch_tokens = max_length, max_batch_tokens
        self.template, self.system_prompt, self.view = template, system_prompt, view
        chat = self._read_chat_with(chat_template_kwargs, tools)
        if view is not None and (template, system_prompt) != (None, None):
            raise ValueError("A view takes the place of template and system_prompt. Give one or the other.")
        if is_url(model):
            raise ValueError(f"{model} is a server's address. Use ServedRewardModel.")
        if not isinstance(model, LocalOrServedModel):  # such a model is already frozen
            model = open_frozen(model, tokenizer, max_length, device, {})
        name = Path(model.name).name or "induced"
        super().__init__(name, model.with_view(view or TemplateView(template, system_prompt), chat), device)

    @classmethod
    def from_pretrained(cls, name: PathLike, **kwargs: Any) -> "InducedRewardModel":
        """Load a model by name or folder, or a reward that `save_pretrained` wrote, with its settings.

        `kwargs` are the constructor's settings and transformers' loading arguments, such as `quantization_config` and
        `device_map`. A saved reward keeps its own `dtype` by default. A model keeps its checkpoint's on a GPU, and is
        loaded in float32 on a CPU.
        """
        own = {key: kwargs.pop(key) for key in (*_OWN_ARGUMENTS, "device", "view") if key in kwargs}
        tokenizer = kwargs.pop("tokenizer", None)
        require_folder(name)
        saved = find_file(name, REWARD_FILE, **kwargs)
        record = read_record(saved) if saved else {}
        settings: dict[str, Any] = {}
        if record.get("kind") == "InducedRewardModel":
            if record.get("subclass", cls.__name__) != cls.__name__:
                raise ValueError(f"{name} holds a {record['subclass']}. Define that class, and use load_reward.")
            settings = record["settings"]
            kwargs = {"dtype": settings.pop("dtype", "auto")} | kwargs
        settings |= own
        return cls(open_frozen(name, tokenizer, settings.get("max_length"), own.get("device"), kwargs), **settings)

    def score(self, prompts: Sequence[Text], completions: Sequence[Text], **columns: Any) -> list[ScoredCompletion]:
        """Score each token of each completion. Rows are text or chat messages; `columns` fill the templates."""
        read, rows = self._encode(prompts, completions, columns, locate=True)
        tokenizer, results, batch = self._model.encoder.tokenizer, [], [tokens for tokens, _ in rows]
        statistics = self._statistics(batch, first_choices=True)
        credits = self._credits(read, batch, statistics)
        for (tokens, spans), row, shares, completion in zip(rows, statistics, credits, completions, strict=True):
            assert row.best is not None
            scored = ScoredCompletion(
                credits=shares,
                spans=spans,
                token_ids=list(tokens.completion),
                tokens=tokenizer.convert_ids_to_tokens(list(tokens.completion)),
                rewards=induced_rewards(row.taken, row.values).tolist(),
                advantages=row.advantages.tolist(),
                first_choices=tokenizer.batch_decode(row.best[:, None].tolist()),
                text=answer(completion),
            )
            results.append(scored)
        return results

    def __call__(self, prompts: Sequence[Text], completions: Sequence[Text], **columns: Any) -> list[float]:
        """Return one score for each row, as TRL's trainers expect from a reward function."""
        read, rows = self._encode(prompts, completions, columns, locate=False)
        batch = [tokens for tokens, _ in rows]
        return [sum(shares) for shares in self._credits(read, batch, self._statistics(batch))]

    def as_scorer(self, name: str, scoring: Scoring) -> Scorer:
        self._place(scoring)
        # The informative score costs a second forward pass, which is wasted on a score that is only logged.
        only_logged = self.reduction == "informative" and not scoring.ranks
        reward = self.variant(reduction="balanced") if only_logged else self
        reward = reward.variant(max_batch_tokens=self.max_batch_tokens or scoring.max_batch_tokens)
        parts = reward._placed(), reward._statistics, reward._credits, scoring
        shared = shared_vocabulary if scoring.has_tools else SharedVocabulary.of
        if vocabulary := shared(self._model.encoder, scoring.encoder):
            return InducedScorer(*parts, vocabulary)
        if scoring.exact or scoring.has_tools:
            return BridgedScorer(*parts)
        return AlignedScorer(name, reward, reward._placed(), scoring)

    def variant(self, view: Callable[[View], View] | None = None, **settings: Any) -> "InducedRewardModel":
        """Return a reward with the same weights and other settings. `view` maps this reward's view to a new one."""
        other = copy.copy(self)
        for name, value in settings.items():
            setattr(other, name, value)
        if view is not None:
            vars(other)["view"] = view(self._model.encoder.view)
            other._model = self._model.with_view(vars(other)["view"])
        return other

    def _statistics(self, batch: Sequence[Tokens], **options: Any) -> list[TokenStatistics]:
        options = {"value": self.value, "log_probs": self.reduction == "informative", **options}
        return self._placed().statistics(batch, max_batch_tokens=self.max_batch_tokens, **options)

    def _credits(self, rows: Sequence[Row], batch: Sequence[Tokens], statistics: Sequence[Any]) -> list[list[float]]:
        encoder, credits, gains = self._model.encoder, [], None
        if self.reduction == "informative":
            bare = partial(self._statistics, value="logsumexp", log_probs=False)
            gains = prompt_gains(encoder, bare, rows, batch, [row.log_probs for row in statistics])
        for i, ((_, ids), row) in enumerate(zip(batch, statistics, strict=True)):
            advantages, empty = row.advantages.double(), encoder.says_nothing(rows[i], ids)
            if gains and not empty:
                credits.append(informative_credits(gains[i], advantages, ids, not encoder.is_truncated(ids)).tolist())
            else:
                credits.append(credits_of(advantages, ids, empty, self.reduction, self.discount).tolist())
        return credits

    def _settings(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in _OWN_ARGUMENTS} | ({"view": self.view} if self.view else {})

    @classmethod
    def _restore(cls, folder: Path, parts: list[Reward], settings: dict[str, Any], **kwargs: Any) -> Reward:
        # A file must not set loading arguments.
        own = {name: value for name, value in settings.items() if name in _OWN_ARGUMENTS}
        return cls.from_pretrained(folder, **own | kwargs)
