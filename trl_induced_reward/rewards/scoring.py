"""The facts about a run that a reward needs to build its `Scorer`."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..text.encoding import Encoder


@dataclass(frozen=True)
class Scoring:
    encoder: Encoder  # the policy's, in a copy that the update does not use
    device: torch.device  # where rewards are computed
    update_device: torch.device  # where the loss needs the rewards of the whole vocabulary
    offload: bool = False
    bf16: bool = False  # rewards never use fp16, even if the run does, because T5 overflows in it
    exact: bool = False  # whether the loss needs the rewards of the whole vocabulary
    raw: bool = False  # whether to give the rewards of equation 3.12 in place of advantages
    scale: float = 1.0  # `scale` and `clip` apply to each reward before its weight
    clip: float | None = None
    ranks: bool = False  # whether scores choose among completions, and are not only logged
    policy: nn.Module | None = None  # while scorers are being made, it still has its initial weights
    sampler_url: str | None = None
    has_tools: bool = False  # whether the rollouts are episodes with tool calls
    max_batch_tokens: int | None = None  # the run's, for a reward that has no limit of its own

    def precision(self, device: torch.device) -> AbstractContextManager[Any]:
        return torch.autocast(device.type, torch.bfloat16) if self.bf16 else nullcontext()
