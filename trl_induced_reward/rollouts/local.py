"""The behavior policy as a frozen copy in this process."""

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from ..compute.language_model import LanguageModel
from ..compute.sampling import sample
from ..models.sharding import named_tensors, whole
from ..protocols import Decoding, Ids, Sample

LAGGED_FILE = "behavior.safetensors"


class LaggedCopy:
    """A frozen copy of the policy, `model`, which holds the policy's weights from the last sync."""

    def __init__(self, policy: nn.Module, model: LanguageModel) -> None:
        self.model = model
        self.memory: int | None = None  # the most bytes for sampling, if the update runs at the same time
        trained = {name for name, parameter in policy.named_parameters() if parameter.requires_grad}
        self._names = trained | ({name for name, _ in policy.named_buffers()} & set(policy.state_dict()))

    @torch.no_grad()
    def sync(self, policy: nn.Module) -> None:
        """Copy the policy's weights. A sharded policy is gathered one weight at a time."""
        live = named_tensors(policy)
        for name, tensor in self._own().items():
            tensor.copy_(whole(live[name]))

    def sample(self, prompts: Sequence[Ids], decoding: Decoding, seeds: Sequence[int]) -> list[Sample]:
        return sample(self.model, prompts, decoding, seeds, self.memory)

    def save(self, folder: Path) -> None:
        save_file({name: tensor.detach().contiguous() for name, tensor in self._own().items()}, folder / LAGGED_FILE)

    @torch.no_grad()
    def load(self, folder: Path) -> None:
        if not (folder / LAGGED_FILE).is_file():
            raise ValueError(f"Cannot resume {folder}: it was saved with save_only_model, or by another sampler.")
        saved = load_file(folder / LAGGED_FILE)
        for name, tensor in self._own().items():
            tensor.copy_(saved[name])

    def _own(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in named_tensors(self.model.module).items() if name in self._names}
