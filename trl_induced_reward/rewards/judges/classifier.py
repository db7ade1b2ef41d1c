"""TRL's sequence-classifier reward models as plain reward functions."""

from collections.abc import Sequence
from typing import Any

import torch
from peft import PeftConfig
from transformers import AutoConfig, AutoModelForSequenceClassification, PreTrainedTokenizerBase
from transformers.utils import find_adapter_config_file

from ...models.loading import load_tokenizer, require_folder
from ...models.server import is_url
from ...models.sharding import fill_from_first_rank, loading_whole
from ...protocols import Row, Text
from ...text.chat_settings import settings_for
from ...text.messages import as_messages, plain
from ..base import name_of, rows_of

_BATCH_ROWS = 16


def require_classifier(name: str) -> None:
    """transformers would give any other model a classifier's head of random weights."""
    if is_url(name):
        raise ValueError(f"{name} is a server's address. Pass ServedRewardModel({name!r}) as the reward.")
    require_folder(name)
    if find_adapter_config_file(name):
        kinds = [f"an adapter for {PeftConfig.from_pretrained(name).task_type}".replace("TaskType.", "")]
    else:
        kinds = AutoConfig.from_pretrained(name, trust_remote_code=False).architectures or []
    if kinds and not any(kind.endswith(("SequenceClassification", "SEQ_CLS")) for kind in kinds):
        raise ValueError(
            f"{name} ({kinds[0]}) is no trained classifier, so its scores would be random. "
            f"To learn from a language model, pass InducedRewardModel({name!r}) as the reward."
        )


def _load(name: str) -> Any:
    require_classifier(name)
    with loading_whole():
        return AutoModelForSequenceClassification.from_pretrained(name, num_labels=1, trust_remote_code=False)


class ClassifierReward:
    """Reads the prompt followed by the completion and returns the first logit, as TRL's trainers do."""

    model: Any

    def __init__(self, model: Any, tokenizer: PreTrainedTokenizerBase | None = None, device: Any = None) -> None:
        if isinstance(model, str):
            model = _load(model)
        else:
            fill_from_first_rank(model)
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
