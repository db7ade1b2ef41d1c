"""TRL's sequence-classifier reward models as plain reward functions."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, PreTrainedTokenizerBase

from ..chat_settings import settings_for
from ..models.loading import load_tokenizer
from ..text import Row, Text, as_messages, plain
from .base import name_of, rows_of

_BATCH_ROWS = 16


class ClassifierReward:
    """Reads the prompt followed by the completion and returns the first logit, as TRL's trainers do."""

    model: Any

    def __init__(self, model: Any, tokenizer: PreTrainedTokenizerBase | None = None, device: Any = None) -> None:
        if isinstance(model, str):
            model = AutoModelForSequenceClassification.from_pretrained(model, num_labels=1, trust_remote_code=False)
        self.model = model if device is None else model.to(device)
        if self.model.can_generate():
            raise ValueError(f"{type(model).__name__} is a language model. Wrap it in InducedRewardModel.")
        self.__name__ = name_of(model)
        self.tokenizer = tokenizer or load_tokenizer(self.model.config._name_or_path)
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self.model.eval().config.get_text_config().pad_token_id = self.tokenizer.pad_token_id

    @torch.no_grad()
    def __call__(self, prompts: Sequence[Text], completions: Sequence[Text], **columns: Any) -> list[float]:
        texts = [self._join(row, text) for row, text in zip(rows_of(prompts, columns), completions, strict=True)]
        scores = []
        for start in range(0, len(texts), _BATCH_ROWS):
            inputs = self.tokenizer(
                texts[start : start + _BATCH_ROWS],
                return_tensors="pt",
                padding=True,
                padding_side="right",
                add_special_tokens=False,
            )
            scores += self.model(**inputs.to(self.model.device)).logits[:, 0].tolist()
        return scores

    def _join(self, row: Row, completion: Text) -> str:
        if isinstance(prompt := row["prompt"], str):
            return prompt + plain(completion)
        messages = prompt + as_messages(completion, "assistant")
        return (
            self.tokenizer.apply_chat_template(messages, tokenize=False, **settings_for(row, {}))
            if self.tokenizer.chat_template
            else plain(messages)
        )
