"""Describes a run to the memory planner: how it is sharded, what its optimizer needs, and what it samples."""

from dataclasses import replace
from typing import Any

import torch
from accelerate import Accelerator

from ..compute.memory import Shards, Workload
from ..protocols import Sampler
from ..rollouts.buffer import RolloutBuffer
from ..rollouts.local import LaggedCopy


def shards_of(accelerator: Accelerator) -> Shards:
    count, state = accelerator.num_processes, accelerator.state
    if fsdp := getattr(state, "fsdp_plugin", None):
        offloads = isinstance(fsdp.cpu_offload, torch.distributed.fsdp.CPUOffloadPolicy)
        return Shards(0, 0, 0) if offloads else Shards(count, count, count)
    if deepspeed := state.deepspeed_plugin:
        stage = deepspeed.zero_stage
        weights, gradients, optimizer = (count if stage >= least else 1 for least in (3, 2, 1))

        def offloaded(what: str) -> bool:
            return deepspeed.hf_ds_config.get_value(f"zero_optimization.offload_{what}.device") in ("cpu", "nvme")

        if offloaded("optimizer"):
            gradients = optimizer = 0
        return Shards(0 if offloaded("param") else weights, gradients, optimizer)
    return Shards()


def optimizer_bytes(args: Any, optimizer: torch.optim.Optimizer | None) -> float:
    """Return the optimizer's bytes for each trained weight. An unknown optimizer counts as 0, so no run is refused."""
    optimizer = getattr(optimizer, "optimizer", optimizer)  # inside Accelerate's wrapper
    name = type(optimizer).__name__.lower() if optimizer else args.optim.value
    moments = 2 if name.startswith("adam") else 1 if name.startswith(("lion", "rmsprop", "adagrad")) else 0
    if "4bit" in name:
        return moments / 2
    return moments if "8bit" in name else 4 * moments


def with_sampling(
    work: Workload, args: Any, sampler: Sampler, buffer: RolloutBuffer, state_width: int, steps: int
) -> Workload:
    """Add the synced trainer's sampling and scoring to the workload of a run with this many steps."""
    period, rows = min(args.sync_steps or steps, steps), len(args.own_places)
    local = sampler.model if isinstance(sampler, LaggedCopy) and sampler.model.device == work.policy.device else None
    return replace(
        work,
        sampler=local,
        decoding=args.decoding,
        sampled_rows=rows * min(buffer.sampled_steps, period),
        samples_meanwhile=bool(local and buffer.overlap_on),
        scored_bytes=4 * state_width * rows * min(buffer.scored_steps, period) * args.max_completion_length,
    )
