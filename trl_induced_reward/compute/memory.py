"""Estimates the memory that a run needs on its device, and chooses a pass size that fits."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import psutil
import torch
from torch import Tensor, nn

from ..protocols import Decoding, Tokens
from . import budget
from .language_model import LanguageModel

# Of the memory left for activations, since allocators cannot use every byte.
_USABLE = {"cpu": 0.5, "accelerator": 0.75}
_MOST_TOKENS = 16384
_CPU_PASS_BYTES, _LEAST_CPU_TOKENS = 2**29, 512  # on a CPU, larger passes are no faster
_COPIES_OF_A_CHUNK = 10  # of logits: the policy's, a teacher's, the loss's terms and their gradients
_PROBE_TOKENS = 31  # a prime, so that the probe's activations are not mistaken for weights by their shape


class Shards(NamedTuple):
    """How many devices share the weights, the gradients and the optimizer's state. 0 means host memory."""

    weights: int = 1
    gradients: int = 1
    optimizer: int = 1


@dataclass(frozen=True)
class Workload:
    """What one process does in a step."""

    policy: LanguageModel
    longest_row: int  # in tokens, prompt and completion together
    rows: int  # in a micro-batch
    optimizer_bytes: float = 8  # for each trained weight. AdamW has two moments in float32
    shards: Shards = field(default_factory=Shards)
    accumulates: bool = False  # whether a step has several micro-batches
    frozen: Mapping[str, Sequence[LanguageModel]] = field(default_factory=dict)  # by their names in the plan
    other_copies: int = 0  # of the trained weights, on this device
    sampler: LanguageModel | None = None
    decoding: Decoding = field(default_factory=Decoding)
    sampled_rows: int = 0  # at once
    samples_meanwhile: bool = False  # whether sampling runs at the same time as the update
    scored_bytes: int = 0  # of frozen models' hidden states, which wait for the update


@dataclass(frozen=True)
class MemoryPlan:
    """Sizes are in bytes, for rows that all reach the length limit."""

    device: torch.device
    available: int
    parts: Mapping[str, int]  # what is held at the peak
    max_batch_tokens: int
    activation_checkpointing: bool
    sampler_memory: int

    @property
    def peak(self) -> int:
        return sum(self.parts.values())

    def __str__(self) -> str:
        checkpointing = ", with activation checkpointing" if self.activation_checkpointing else ""
        text = f"Expected memory on {self.device}: up to {_gb(self.peak)} of {_gb(self.available)} "
        text += f"({_listed(self.parts)}). A pass holds up to {self.max_batch_tokens:,} tokens{checkpointing}."
        if self.peak > self.available:
            text += " Rows that long will not fit: lower max_completion_length, max_length or max_batch_tokens."
        return text


class Activations(NamedTuple):
    """What a pass keeps for its backward pass, in bytes."""

    per_token: float
    per_pair: float  # of tokens in a row, where attention keeps its scores
    cast_weights: int  # autocast's copies
    layers: int
    width: int

    def token_bytes(self, longest: int, checkpointing: bool) -> float:
        """Return the bytes for each token. With checkpointing, a pass keeps only each layer's input.

        The layer that is in its backward pass needs 1.5 times its activations.
        """
        layer = (self.per_token + self.per_pair * longest) / self.layers
        return 1.5 * layer + (4 * self.width * self.layers if checkpointing else (self.layers - 1) * layer)


def plan_memory(
    work: Workload,
    readable: LanguageModel,
    held: Iterable[Tensor] = (),
    max_batch_tokens: int | None = None,
    checkpointing: bool | None = None,
) -> MemoryPlan:
    """Choose the settings that are not given. Raise a ValueError if the weights, gradients and optimizer cannot fit.

    Args:
        readable: The policy or, if that is sharded, a whole copy of it.
        held: The optimizer's state, if it exists already.
    """
    policy, device = work.policy, work.policy.device
    kind, in_use = budget.kind_of(device), budget.used_memory(device)
    available = in_use + budget.free_memory(device)
    trained = {name: weight for name, weight in policy.module.named_parameters() if weight.requires_grad}
    lasting, resident = _lasting(work, list(trained.values()))
    lasting["other"] = max(in_use - resident - sum(t.nbytes for t in held if t.device == device), 0)
    gradients = _share(sum(_bytes(w) for w in trained.values() if _is_for(w, work)), work.shards.gradients)
    _require_room(work, lasting | {"gradients": gradients}, available)

    activations = measure_activations(readable, trained)
    room = available - sum(lasting.values()) - work.scored_bytes
    if work.samples_meanwhile:
        room //= 2
    fixed = {"gradients": gradients, "cast weights": activations.cast_weights, "logits": _head_bytes(policy)}
    usable = _USABLE[kind] * (room - sum(fixed.values()))

    longest, step_tokens = work.longest_row, work.rows * work.longest_row
    if checkpointing is None:
        needed = max(longest, min(max_batch_tokens or 0, step_tokens)) * activations.token_bytes(longest, False)
        checkpointing = needed > usable and policy.base.supports_gradient_checkpointing
    token_bytes = activations.token_bytes(longest, checkpointing)
    if max_batch_tokens is None:
        most = (
            _MOST_TOKENS if kind != "cpu" else min(max(_CPU_PASS_BYTES / token_bytes, _LEAST_CPU_TOKENS), _MOST_TOKENS)
        )
        max_batch_tokens = budget.power_of_two(int(min(usable / token_bytes, most)))
    pass_bytes = int(max(longest, min(max_batch_tokens, step_tokens)) * token_bytes)

    # Activations are freed as gradients are made, so both are held together only if a step has a second pass.
    update = fixed | {"activations": pass_bytes, "teachers' states": work.scored_bytes}
    if step_tokens <= max_batch_tokens and not work.accumulates:
        del update["gradients" if gradients < pass_bytes else "activations"]
    sampler_memory = max(int(budget.SAMPLER_SHARE[kind] * room), 0)
    sampling = {"sampler's cache": _sampler_bytes(work, sampler_memory)}
    busiest = update | sampling if work.samples_meanwhile else max(update, sampling, key=lambda x: sum(x.values()))
    return MemoryPlan(device, available, lasting | busiest, max_batch_tokens, checkpointing, sampler_memory)


def measure_activations(model: LanguageModel, trained: Collection[str]) -> Activations:
    """Count what autograd saves in a pass over one short row. This works for any family, adapter and precision."""
    half = min(_PROBE_TOKENS, (model.encoder.max_length - len(model.encoder.decoder_prefix)) // 2)
    token = model.examples()[0].prompt[0]
    weights = list(model.module.parameters())
    shapes = {tuple(sorted(weight.shape)) for weight in weights if weight.ndim > 1}
    kept: dict[int, Tensor] = {}  # so that no address is used twice
    cast_weights = 0

    def count(tensor: Tensor) -> None:
        nonlocal cast_weights
        if isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter) or tensor.layout != torch.strided:
            return
        if tuple(sorted(tensor.shape)) in shapes:
            cast_weights += tensor.nbytes
        else:
            kept[tensor.untyped_storage().data_ptr()] = tensor.detach()

    _ = model.head  # its first use tries the fast paths, which must not be counted
    with (
        model.inference(layer_by_layer=True),
        _requiring_grad(model.module, trained),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(count, lambda nothing: nothing),
    ):
        model.states([Tokens((token,) * half, (token,) * half)])
    squares = [(side, side) for side in (half, 2 * half - 1)]
    total = sum(tensor.untyped_storage().nbytes() for tensor in kept.values())
    scores = sum(tensor.untyped_storage().nbytes() for tensor in kept.values() if tensor.shape[-2:] in squares)
    tokens, layers = 2 * half - 1, getattr(model.config, "num_hidden_layers", None) or 1
    return Activations(max(total - scores, 1) / tokens, scores / tokens**2, cast_weights, layers, model.width)


def _lasting(work: Workload, trained: list[nn.Parameter]) -> tuple[dict[str, int], int]:
    """Return what stays on the device for the whole run, and how many of those bytes are already there."""
    device, weights = work.policy.device, list(work.policy.module.parameters())
    seen = {id(weight) for weight in weights}
    resident = sum(weight.nbytes for weight in weights if weight.device == device)
    parts = {"policy": _share(sum(_bytes(w) for w in weights if _is_for(w, work)), work.shards.weights)}
    for name, models in work.frozen.items():
        own = {id(w): w for model in models for w in model.module.parameters() if w.device == device}
        parts[name] = sum(weight.nbytes for key, weight in own.items() if key not in seen)
        resident += parts[name]
        seen |= own.keys()
    trained = [weight for weight in trained if _is_for(weight, work)]
    count = sum(getattr(weight, "ds_numel", weight.numel()) for weight in trained)
    parts["optimizer"] = _share(int(work.optimizer_bytes * count), work.shards.optimizer)
    parts["spare copies"] = work.other_copies * sum(map(_bytes, trained))
    return parts, resident


def _require_room(work: Workload, parts: Mapping[str, int], available: int) -> None:
    """Refuse a run only for what every step needs, since its completions may stay short."""
    device = work.policy.device
    swap = psutil.swap_memory().free if device.type == "cpu" else 0
    if sum(parts.values()) <= available + swap:
        return
    remedies = []
    if parts["gradients"] > parts["policy"] / 10:
        remedies += ["train an adapter (peft_config)", "use a smaller optimizer (optim='adamw_8bit')"]
    else:
        remedies += ["load the policy in bfloat16 or in 4 bits (model_init_kwargs)"]
    if device.type != "cpu" and any(parts[name] for name in work.frozen):
        remedies += ["set offload_frozen or rollout_device", "quantise the teacher or serve it with vLLM"]
    remedies += ["shard the run over more devices"]
    raise ValueError(
        f"This run cannot fit on {device}, which has {_gb(available)} for it. Before any activations it needs "
        f"{_gb(sum(parts.values()))} ({_listed(parts)}). To make it fit, {'; or '.join(remedies)}."
    )


def _head_bytes(policy: LanguageModel) -> int:
    """Return the bytes of a chunk of logits, and of a trained head's gradient before it is accumulated."""
    head = policy.head
    if not head.separate:  # the logits are among the activations
        return 0
    rows = head.chunks(torch.empty(1, device=policy.device))[0].stop
    matrix = sum(_bytes(weight) for weight in head.layer.parameters() if weight.requires_grad)
    return 4 * _COPIES_OF_A_CHUNK * rows * policy.vocabulary_size + 2 * matrix


def _sampler_bytes(work: Workload, memory: int) -> int:
    if work.sampler is None:
        return 0
    prompt_tokens = max(work.longest_row - work.decoding.max_new_tokens, 1)
    with work.sampler.inference(layer_by_layer=True):
        sampler = budget.SamplerBudget(work.sampler, work.decoding, memory)
    return sampler.rows(prompt_tokens, work.sampled_rows) * sampler.row_bytes(prompt_tokens)


@contextmanager
def _requiring_grad(module: nn.Module, names: Collection[str]) -> Iterator[None]:
    frozen = [weight for name, weight in module.named_parameters() if name in names and not weight.requires_grad]
    for weight in frozen:
        weight.requires_grad_(True)
    try:
        yield
    finally:
        for weight in frozen:
            weight.requires_grad_(False)


def _is_for(weight: nn.Parameter, work: Workload) -> bool:
    """Whether a weight counts on this device. A device map puts some weights on other devices."""
    return not work.policy.is_placed or weight.device == work.policy.device


def _bytes(weight: nn.Parameter) -> int:
    """Return the size of the whole weight, even if ZeRO-3 has partitioned it."""
    return getattr(weight, "ds_numel", weight.numel()) * weight.element_size()


def _share(size: int, shards: int) -> int:
    return size // shards if shards else 0


def _gb(size: int) -> str:
    return f"{size / 1e9:.1f} GB"


def _listed(parts: Mapping[str, int]) -> str:
    shown = sorted((item for item in parts.items() if item[1] >= sum(parts.values()) / 100), key=lambda item: -item[1])
    return ", ".join(f"{name} {size / 1e9:.1f}" for name, size in shown)
