"""A baseline from Hao (2023), after Wu et al. (2017): a model that has learned to predict a sample's sentence BLEU."""

import os
import random
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from tqdm.auto import trange
from transformers import PreTrainedTokenizerBase

from ...compute.language_model import LanguageModel
from ...compute.sampling import derive_seed, sample
from ...compute.statistics import batches
from ...evaluation.sentences import sentence_metric
from ...models.copies import checksum, frozen_copy
from ...models.loading import Model, load_model, load_tokenizer
from ...models.saving import has_adapter, merged
from ...models.sharding import fill_from_first_rank
from ...protocols import Decoding, Text, Tokens, Turns
from ...storage.files import PathLike
from ...storage.formats import read_record
from ...text.encoding import Encoder
from ...text.messages import answer
from ...text.views import TemplateView
from ..base import REWARD_FILE, Reward, TokenCredit
from ..model_reward import ModelReward

_HEAD_FILE = "regression_head.safetensors"
_SETTINGS = ("dense", "template", "chat_template_kwargs", "tools")


class RegressionRewardModel(ModelReward):
    """Predicts a completion's sentence BLEU, from 0 to 1, without seeing a reference. Train it with `fit`.

    Args:
        model: A fine-tuned model, or its name. It is copied, and its hidden states feed a linear head.
        tokenizer: Its tokenizer. By default, the one saved with the model.
        dense: Whether each token gets the change that it makes to the prediction. If not, the last token gets it all.
        template: The model's prompt template.
        device: Where to compute. By default, the device of the process that calls it.
        chat_template_kwargs: For the chat template. By default the policy's.
        tools: For the chat template. By default the policy's.
    """

    def __init__(
        self,
        model: Model | PathLike,
        tokenizer: PreTrainedTokenizerBase | None = None,
        dense: bool = True,
        template: str | None = None,
        device: str | torch.device | None = None,
        *,
        chat_template_kwargs: dict[str, Any] | None = None,
        tools: Sequence[Any] | None = None,
    ) -> None:
        module = load_model(model) if isinstance(model, str | os.PathLike) else frozen_copy(model)
        fill_from_first_rank(module)
        module = merged(module) if has_adapter(module) else module
        source = model if isinstance(model, str | os.PathLike) else module.config._name_or_path
        chat = self._read_chat_with(chat_template_kwargs, tools)
        encoder = Encoder(module, tokenizer or load_tokenizer(source), TemplateView(template), chat_settings=chat)
        super().__init__("regression", LanguageModel(module.requires_grad_(False).eval(), encoder), device)
        self.dense, self.template = dense, template
        with self._placed().inference():
            width = self._model.states(self._model.examples()).shape[-1]
        self._head = nn.Linear(width, 1)
        for parameter in self._head.parameters():
            nn.init.zeros_(parameter)
        self._fitted = False

    @classmethod
    def from_pretrained(cls, folder: PathLike, **kwargs: Any) -> "RegressionRewardModel":
        """Load what `save_pretrained` wrote. `kwargs` are the constructor's settings and loading arguments."""
        own = {key: kwargs.pop(key) for key in (*_SETTINGS, "device") if key in kwargs}
        settings = read_record(Path(folder) / REWARD_FILE)["settings"]
        kwargs = {"dtype": settings.pop("dtype", "auto")} | kwargs
        reward = cls(load_model(folder, **kwargs), load_tokenizer(folder, **kwargs), **{**settings, **own})
        reward._head.load_state_dict(load_file(Path(folder) / _HEAD_FILE))
        reward._fitted = True
        return reward

    def fit(
        self,
        pairs: Iterable[Mapping[str, Any]],
        steps: int = 300,
        batch_size: int = 16,
        learning_rate: float = 1e-4,
        max_completion_length: int = 64,
        seed: int = 0,
    ) -> list[float]:
        """Learn from the model's own samples for labeled `pairs`, two for each prompt. Returns each step's loss.

        Every prefix of a sample is trained toward that sample's BLEU, so it learns to predict the expected BLEU.
        """
        rows = list(pairs)
        if not rows or any(row.get("prompt") is None or row.get("completion") is None for row in rows):
            raise ValueError("RegressionRewardModel learns from pairs: every row needs a prompt and a completion.")
        model = self._placed()
        random.Random(seed).shuffle(rows)
        chosen = [rows[i // 2 % len(rows)] for i in range(steps * batch_size)]
        prompts = [model.encoder.prompt(row, max_completion_length + 1) for row in chosen]
        seeds = [derive_seed(seed, i) for i in range(len(chosen))]
        samples = sample(model, prompts, Decoding(max_completion_length, temperature=1.0), seeds)
        texts = [model.encoder.decode(sampled.ids) for sampled in samples]
        bleu = [
            sentence_metric("bleu")(text, answer(row["completion"])) for text, row in zip(texts, chosen, strict=True)
        ]

        parameters = [*model.module.requires_grad_(True).parameters(), *self._head.to(model.device).parameters()]
        optimizer, losses = torch.optim.AdamW(parameters, learning_rate, fused=True), []
        if not self._fitted:
            nn.init.constant_(self._head.bias, sum(bleu) / len(bleu))
        for step in trange(steps, desc="Regression"):
            batch = range(step * batch_size, (step + 1) * batch_size)
            predictions = self._predict([Tokens(prompts[i], samples[i].ids) for i in batch])
            loss = torch.cat([row - bleu[i] for i, row in zip(batch, predictions, strict=True)]).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        model.module.requires_grad_(False)
        self._fitted = True
        return losses

    def score(self, prompts: Sequence[Text], completions: Sequence[Text], **columns: Any) -> list[TokenCredit]:
        """A reward for each token. A completion's rewards add up to its predicted BLEU."""
        if not self._fitted:
            raise ValueError("This RegressionRewardModel has not been trained. Call fit(pairs) first.")
        model, rows = self._placed(), self._encode(prompts, completions, columns, locate=True)[1]
        results = {}
        with model.inference():
            for indices in batches(model, [tokens for tokens, _ in rows]):
                for i, values in zip(indices, self._predict([rows[i][0] for i in indices]), strict=True):
                    changes = values.diff(prepend=values.new_zeros(1)).tolist()
                    paid = changes if self.dense else [0.0] * (len(changes) - 1) + [values[-1].item()]
                    results[i] = TokenCredit(paid, rows[i][1])
        return [results[i] for i in range(len(rows))]

    def _predict(self, rows: list[Tokens]) -> list[Tensor]:
        """The prediction after each token, read from the hidden state that has just seen that token."""
        pad, splits = self._model.encoder.pad_id, (row.turns for row in rows)
        extended = [Turns.of([*earlier, Tokens(last.prompt, (*last.completion, pad))]) for *earlier, last in splits]
        states = self._model.states(extended).float()
        values = self._head.to(states.device)(nn.functional.layer_norm(states, states.shape[-1:]))[:, 0].float()
        return [row[1:] for row in values.split([len(row.completion) for row in extended])]

    def _checksums(self) -> Sequence[str]:
        return [*super()._checksums(), checksum(self._head)]

    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _SETTINGS}

    def _save_weights(self, folder: Path) -> None:
        super()._save_weights(folder)
        save_file(self._head.state_dict(), folder / _HEAD_FILE)

    def __getstate__(self) -> dict[str, Any]:
        self._head.cpu()
        return super().__getstate__()

    @classmethod
    def _restore(cls, folder: Path, parts: list[Reward], settings: dict[str, Any], **kwargs: Any) -> Reward:
        return cls.from_pretrained(folder, **kwargs)
