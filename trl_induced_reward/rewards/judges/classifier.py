"""A sequence classifier as a reward. It reads each row in the format that it was trained on."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel, load_peft_weights
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForSequenceClassification, PreTrainedTokenizerBase
from transformers.utils import find_adapter_config_file

from ...models.copies import checksum
from ...models.loading import base_of, find_file, from_pretrained, hub_arguments, load_tokenizer, require_folder
from ...models.saving import adapter_state, save_merged
from ...models.server import is_url
from ...models.sharding import available_device, fill_from_first_rank, loading_whole, process_device
from ...protocols import Row, Text
from ...storage.files import PathLike
from ...text.chat_settings import settings_for
from ...text.encoding import tokenizer_checksum
from ...text.messages import answer, as_messages, naming_row, plain
from ..base import Reward, check_rows, name_of, rows_of
from ..scoring import Scoring

logger = logging.getLogger(__name__)

_BATCH_TOKENS = 8192
_SETTINGS = ("label", "pair", "append_eos")
_POSITIVE_LABELS = ("positive", "pos")
_HEAD_WEIGHTS = ("score.weight", "classifier.weight", "out_proj.weight")

Inputs = dict[str, list[int]]


class ClassifierReward(Reward):
    """Gives each completion one score, from a sequence classifier that reads the prompt and the completion.

    Our trainers build this reward when `reward_funcs` holds a classifier or a classifier's name.

    Args:
        model: The classifier, or its name or folder. An object is not copied.
        tokenizer: Its tokenizer. By default, the one saved with the model.
        device: Where to compute. By default, the device of the process that calls it.
        label: For a classifier with several labels, the name or index of the one whose log-odds is the reward. By
            default the one named "positive".
        pair: Give prompt and completion as the tokenizer's two segments, as cross-encoders take them.
        append_eos: End plain text with the stop token. By default, only if TRL's `RewardTrainer` trained the model.
        **loading: For a model given by name, transformers' loading arguments, such as `dtype`.
    """

    _read_only = ("label",)

    def __init__(
        self,
        model: Any,
        tokenizer: PreTrainedTokenizerBase | None = None,
        device: str | torch.device | None = None,
        *,
        label: str | int | None = None,
        pair: bool = False,
        append_eos: bool | None = None,
        **loading: Any,
    ) -> None:
        if isinstance(model, str | os.PathLike):
            source = os.fspath(model)
            model = _load(source, loading)
        else:
            source = model.config._name_or_path
            fill_from_first_rank(model)
        if base_of(model).can_generate():
            raise ValueError(f"{type(model).__name__} is a language model. Wrap it in InducedRewardModel.")
        super().__init__(Path(source).name or name_of(model))
        self.label, self.pair = _label_index(model.config, label, self.__name__), pair
        self.model, self.tokenizer = model.eval(), tokenizer or load_tokenizer(source, **loading)
        self.device = None if device is None else available_device(device)
        self.append_eos = _from_reward_trainer(model, source, loading) if append_eos is None else append_eos
        config = model.config.get_text_config()
        if config.pad_token_id is None and isinstance(model, PeftModel):
            config.pad_token_id = self.tokenizer.pad_token_id  # an adapter is saved without its base model's config
        self._limit = min(self.tokenizer.model_max_length, getattr(config, "max_position_embeddings", None) or 10**9)
        self._truncated_prompts = 0

    @property
    def truncated_prompts(self) -> int:
        """How many prompts have been cut to fit the model."""
        return self._truncated_prompts

    @torch.no_grad()
    def __call__(self, prompts: Sequence[Text], completions: Sequence[Text], **columns: Any) -> list[float]:
        check_rows(prompts, completions)
        inputs = []
        for index, (row, completion) in enumerate(zip(rows_of(prompts, columns), completions, strict=True)):
            with naming_row(index, prompts):
                inputs.append(self._fitted(self._tokenised(row, completion), completion))
        if not (hasattr(self.model, "hf_device_map") or getattr(self.model, "is_quantized", False)):
            self.model.to(self.device or (process_device() if self.model.device.type == "cpu" else self.model.device))
        size = max(_BATCH_TOKENS // max((len(row["input_ids"]) for row in inputs), default=1), 1)
        batches = (inputs[start : start + size] for start in range(0, len(inputs), size))
        return [score for batch in batches for score in self._scores(self._logits(batch)).tolist()]

    def _tokenised(self, row: Row, completion: Text) -> Inputs:
        tokenizer, prompt = self.tokenizer, row["prompt"]
        options = {"return_attention_mask": True, "verbose": False}
        if self.pair:
            return dict(tokenizer(plain(prompt), answer(completion), **options))
        if not isinstance(prompt, str) and tokenizer.chat_template:
            settings = settings_for(row, {}) | {"add_generation_prompt": False, "chat_template": None}
            text = tokenizer.apply_chat_template(
                prompt + as_messages(completion, "assistant"), tokenize=False, **settings
            )
            return dict(tokenizer(text, add_special_tokens=False, **options))
        text = prompt + plain(completion) if isinstance(prompt, str) else f"{plain(prompt)}\n{plain(completion)}"
        if self.append_eos and tokenizer.eos_token and not text.endswith(tokenizer.eos_token):
            text += tokenizer.eos_token
        inputs = tokenizer(text, **options)
        doubled = inputs.input_ids[:2] == [tokenizer.bos_token_id] * 2  # the prompt already had a start token
        return {name: values[1:] if doubled else values for name, values in inputs.items()}

    def _fitted(self, inputs: Inputs, completion: Text) -> Inputs:
        """Cut the start of the prompt if the row is too long. The first token stays, since it may be special."""
        if not inputs["input_ids"]:
            raise ValueError("The prompt and the completion are both empty.")
        if (excess := len(inputs["input_ids"]) - self._limit) <= 0:
            return inputs
        if (length := len(self.tokenizer(plain(completion), verbose=False).input_ids)) >= self._limit:
            raise ValueError(f"A completion of {length} tokens does not fit {self.__name__}'s limit of {self._limit}.")
        if not self._truncated_prompts:
            logger.warning(f"A prompt lost its start to fit {self._limit} tokens. Later cuts are only counted.")
        self._truncated_prompts += 1
        return {name: values[:1] + values[1 + excess :] for name, values in inputs.items()}

    def _logits(self, batch: list[Inputs]) -> Tensor:
        """A decoder finds a row's last token by its config's padding token, so the rows are padded with that token."""
        config = self.model.config.get_text_config()
        own = config.pad_token_id
        last_tokens = {row["input_ids"][-1] for row in batch}
        pad = min(set(range(len(batch) + 1)) - last_tokens) if own is None else own
        tensors = {
            name: pad_sequence([torch.tensor(row[name]) for row in batch], True, pad if name == "input_ids" else 0)
            for name in batch[0]
        }
        config.pad_token_id = pad
        try:
            return self.model(**{name: x.to(self.model.device) for name, x in tensors.items()}).logits.float()
        finally:
            config.pad_token_id = own

    def _scores(self, logits: Tensor) -> Tensor:
        if logits.shape[1] == 1 or self.model.config.problem_type in ("multi_label_classification", "regression"):
            return logits[:, self.label]
        others = torch.cat([logits[:, : self.label], logits[:, self.label + 1 :]], 1)
        return logits[:, self.label] - others.logsumexp(1)

    def _place(self, scoring: Scoring) -> None:
        self.device = self.device or scoring.device

    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _SETTINGS}

    def _checksums(self) -> Sequence[str]:
        model = self.model
        return [checksum(model), str(model.dtype), repr(adapter_state(model)), tokenizer_checksum(self.tokenizer)]

    def _save_weights(self, folder: Path) -> None:
        save_merged(self.model, folder, self.tokenizer)

    @classmethod
    def _restore(cls, folder: Path, parts: list[Reward], settings: dict[str, Any], **kwargs: Any) -> Reward:
        return cls(folder, **{name: settings[name] for name in _SETTINGS} | kwargs)


def require_classifier(name: str, **loading: Any) -> None:
    """Refuse a model that is not a classifier. transformers would give it a classification head of random weights."""
    if is_url(name):
        raise ValueError(f"{name} is a server's address. Pass ServedRewardModel({name!r}) as the reward.")
    require_folder(name)
    hub = hub_arguments(loading)
    if find_adapter_config_file(name, **hub):
        kinds = [f"an adapter for {PeftConfig.from_pretrained(name, **hub).task_type}".replace("TaskType.", "")]
    else:
        trusted = loading.get("trust_remote_code", False)
        kinds = AutoConfig.from_pretrained(name, trust_remote_code=trusted, **hub).architectures or []
    if kinds and not any(kind.endswith(("SequenceClassification", "SEQ_CLS")) for kind in kinds):
        raise ValueError(
            f"{name} ({kinds[0]}) is not a trained classifier, so its scores would be random. "
            f"To learn from a language model, pass InducedRewardModel({name!r}) as the reward."
        )


def _load(name: str, loading: dict[str, Any]) -> Any:
    require_classifier(name, **loading)
    options, hub = {"trust_remote_code": False, **loading}, hub_arguments(loading)
    with loading_whole():
        if not find_adapter_config_file(name, **hub):
            return from_pretrained(AutoModelForSequenceClassification, name, **options)
        # An adapter's config lacks the number of labels, so it is read from the shape of the head.
        adapter = PeftConfig.from_pretrained(name, **hub)
        heads = [x for key, x in load_peft_weights(name, "cpu", **hub).items() if key.endswith(_HEAD_WEIGHTS)]
        options |= {"revision": adapter.revision or "main"} | ({"num_labels": len(heads[-1])} if heads else {})
        base = from_pretrained(AutoModelForSequenceClassification, adapter.base_model_name_or_path, **options)
        return PeftModel.from_pretrained(base, name, **hub)


def _label_index(config: Any, label: str | int | None, name: str) -> int:
    labels = [str(config.id2label[index]) for index in range(config.num_labels)]
    if isinstance(label, int) and 0 <= label < len(labels):
        return label
    if label is None and len(labels) == 1:
        return 0
    wanted = _POSITIVE_LABELS if label is None else (str(label).lower(),)
    found = [index for index, text in enumerate(labels) if text.lower() in wanted]
    if len(found) != 1:
        raise ValueError(
            f"The classifier {name} has the labels {', '.join(labels)}. "
            "Say which one to reward: pass ClassifierReward(model, label=...)."
        )
    return found[0]


def _from_reward_trainer(model: Any, source: PathLike, loading: dict[str, Any]) -> bool:
    """Whether TRL's `RewardTrainer` trained the model. Its pickled config is searched as bytes, and never loaded."""
    if "reward-trainer" in (getattr(model, "model_tags", None) or ()):
        return True
    try:
        path = find_file(source, "training_args.bin", **loading) if source else None
    except (OSError, ValueError):  # the folder that a model object came from may be gone
        return False
    return path is not None and b"RewardConfig" in Path(path).read_bytes()
