"""Builds the synced trainer's sampler, and the buffer that decides how many steps are sampled and scored at once."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from accelerate import Accelerator
from torch import nn

from ..protocols import Row, Sampler
from ..rewards.mixture import RewardMixture
from ..rollouts.buffer import RolloutBuffer
from ..rollouts.episodes import Draw, Episodes
from ..rollouts.local import LaggedCopy
from ..rollouts.vllm import VLLMSampler
from ..rollouts.vllm_engines import ColocatedEngine, ServerEngine
from .feed import Feed
from .policy import Policy
from .synced_config import SyncedReinforceConfig

# A single step may exceed each of these limits.
_MOST_SAMPLED_ROWS = 8192
_MOST_ENVIRONMENTS = 512  # environments or tool threads in use at once, over all processes
_SCORED_BYTES = 2**27  # for the frozen models' hidden states, which wait for the update


def make_sampler(module: nn.Module, policy: Policy, args: SyncedReinforceConfig, accelerator: Accelerator) -> Sampler:
    if not args.use_vllm:
        return LaggedCopy(module, policy.frozen(args.own_rollout_device))
    if policy.encoder.is_encoder_decoder or policy.model.has_virtual_tokens:
        raise ValueError("use_vllm takes a causal model, whole or with LoRA.")
    needed_base, lagged = policy.copies_need_base, LaggedCopy(module, policy.frozen(offload=True))
    policy.copies_need_base = needed_base  # this copy never samples
    engine = (ServerEngine if args.vllm_url else ColocatedEngine)(lagged.model, args, accelerator)
    policy.encoder.max_length = min(policy.encoder.max_length, engine.max_length or policy.encoder.max_length)
    return VLLMSampler(lagged, engine, args.decoding, policy.gather_base)


def make_buffer(
    requests: Callable[[int], Sequence[tuple[Row, int]]],
    sample: Draw,
    rewards: RewardMixture,
    policy: Policy,
    feed: Feed,
    episodes: Episodes | None,
    args: Any,
) -> RolloutBuffer:
    rows = len(args.own_places)
    overlap_on = args.own_rollout_device or (args.device if args.vllm_url else None)
    if policy.copies_need_base or episodes:  # gathering weights and running tools may need the main thread
        overlap_on = None
    sampled = max(_MOST_SAMPLED_ROWS // rows, 1)
    if episodes:
        is_costly = episodes.toolbox.has_environments or args.threaded_tools == "all"
        sampled = max((_MOST_ENVIRONMENTS if is_costly else _MOST_SAMPLED_ROWS) // args.completions_per_step, 1)
    if args.steps_per_generation:
        sampled = max(args.steps_per_generation // args.gradient_accumulation_steps, 1)
    elif overlap_on and args.sync_steps:  # the first samples after a sync cannot overlap with an update
        sampled = min(sampled, math.ceil(args.sync_steps / 4))
    if episodes:
        episodes.at_once = rows * min(sampled, args.sync_steps or sampled)
    scored = _SCORED_BYTES // (4 * rows * args.max_completion_length * max(rewards.state_width, 1))
    return RolloutBuffer(
        requests,
        sample,
        rewards.signals,
        args.decoding,
        policy.encoder,
        sampled_steps=sampled,
        scored_steps=max(min(scored, sampled // 4 if overlap_on else sampled), 1),
        overlap_on=overlap_on,
        before_work=lambda: policy.gather_base() if policy.copies_need_base else None,
        steps_per_epoch=feed.steps_per_epoch,
        episodes=episodes,
        in_lockstep=args.use_vllm and args.vllm_mode == "colocate" and args.vllm_tensor_parallel_size > 1,
    )
