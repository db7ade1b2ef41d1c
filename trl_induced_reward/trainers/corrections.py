"""Corrects the `Trainer` where it would shard or restore a model wrongly, or overwrite a user's model card."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from safetensors import safe_open
from torch import nn

from ..models.loading import Model, from_pretrained
from ..storage.files import PathLike
from ..storage.ownership import is_own, record_own
from ..trl_internals import BaseTrainer
from .policy import Policy


class CorrectedTrainer(BaseTrainer):
    _policy: Policy

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        with _embeddings_in_root(self._policy.model.module) if self.is_fsdp_enabled else nullcontext():
            return super()._prepare_for_training(*args, **kwargs)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if self.is_fsdp_enabled or not _restore_renamed(self._policy.model.module, resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        has_own_files = self.is_fsdp_enabled or self.is_deepspeed_enabled
        if has_own_files or not _restore_renamed(self._policy.model.module, str(self.state.best_model_checkpoint)):
            super()._load_best_model()

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """A finished run's learning rate has decayed to 0. An extended run takes the rate from its new schedule."""
        super()._load_optimizer_and_scheduler(checkpoint)
        schedule = getattr(self.lr_scheduler, "scheduler", self.lr_scheduler)
        if checkpoint and isinstance(schedule, torch.optim.lr_scheduler.LambdaLR):
            schedule.last_epoch -= 1
            schedule.step()

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        """A checkpoint stores a tied weight under one name, so its other names must not be reported as missing."""
        named = list(self.model.named_parameters(remove_duplicate=False))
        loaded = {id(weight) for name, weight in named if name not in load_result.missing_keys}
        tied = {name for name, weight in named if id(weight) in loaded}
        missing = [name for name in load_result.missing_keys if name not in tied]
        super()._issue_warnings_after_load(load_result._replace(missing_keys=missing))

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """A README that the user wrote or edited is left alone."""
        card = Path(self.args.output_dir) / "README.md"
        if self.is_world_process_zero() and (not card.is_file() or not card.stat().st_size or is_own(card)):
            super().create_model_card(*args, **kwargs)
            record_own(card.parent, [card])


def _restore_renamed(module: Model, checkpoint: PathLike) -> bool:
    """Load the checkpoint if its weights have other names than the model's, and return whether that was so.

    transformers renames or splits some weights as it saves them, such as those of experts and multimodal models. The
    Trainer does not undo that, so it would keep the initial weights and only warn.
    """
    files = Path(checkpoint).glob("model*.safetensors")
    stored = {name for file in files for name in safe_open(file, "pt").keys()}  # noqa: SIM118
    if isinstance(module, PeftModel) or stored <= module.state_dict().keys():
        return False
    loaded = from_pretrained(type(module), checkpoint, config=copy.deepcopy(module.config), dtype=torch.float32)
    module.load_state_dict(loaded.state_dict())
    return True


@contextmanager
def _embeddings_in_root(model: Model) -> Iterator[None]:
    """Hide an encoder-decoder's embeddings while Accelerate shards it, so that they stay in FSDP's root group.

    Accelerate would group two of the four modules that share them, which FSDP2 refuses.
    """
    hidden = ("get_input_embeddings", "get_output_embeddings") if model.config.is_encoder_decoder else ()
    vars(model).update(dict.fromkeys(hidden, lambda: None))
    try:
        yield
    finally:
        for name in hidden:
            del vars(model)[name]
