"""Gives each of PyTorch's operators a CUDA kernel: the checking one of `device.cpp`, or one written here."""

from enum import IntFlag
from functools import partial

import torch

from . import counts
from .library import native
from .torch_cuda import properties

aten = torch.ops.aten
_python_kernels = torch.library.Library("aten", "IMPL")


class Rule(IntFlag):
    METADATA = 1  # it changes only a tensor's description, and launches nothing
    HOST_SCALARS = 2  # it takes a CPU tensor without dimensions beside CUDA tensors
    INDEXES = 4  # it takes indices from the CPU, and waits while it copies them
    COPIES = 8
    WAITS = 16  # the host needs its result, or its result's size
    ALLOCATES = 32
    FLOATS_ONLY = 64


_NAMES = {
    Rule.METADATA: "view as_strided _reshape_alias unfold view_as_real view_as_complex set_ resize_ is_set_to",
    Rule.HOST_SCALARS: "masked_fill_ fill_ where _index_put_impl_ index_fill_ floor_divide floor_divide_",
    Rule.INDEXES: "index _index_put_impl_ _unsafe_index",
    Rule.COPIES: "copy_",
    Rule.WAITS: """_local_scalar_dense nonzero masked_select equal bincount _unique _unique2 unique_dim
        unique_consecutive unique_dim_consecutive""",
    Rule.ALLOCATES: "empty empty_strided",
    Rule.FLOATS_ONLY: "mm addmm addmm_ bmm baddbmm baddbmm_ addmv dot",
}
# CUDA has one kernel for each of these, where a CPU build calls other operators.
_FUSED = {"copy_", "convolution", "convolution_backward", "_fused_rms_norm", "_grouped_mm", "native_group_norm"}


def register():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    _register_python_kernels()
    for full_name in torch._C._dispatch_get_all_op_names():
        name, _, overload = full_name.removeprefix("aten::").partition(".")
        is_fused = (name.startswith("_foreach_") or name in _FUSED) and "out" not in overload
        is_missing = full_name.startswith("aten::") and not has_kernel(full_name, "CUDA")
        if is_missing and (is_fused or has_kernel(full_name, "CPU")):
            native.sim_register(full_name.encode(), int(_rules(name, overload or "default")))


def _rules(name, overload):
    rules = sum(rule for rule, names in _NAMES.items() if name in names.split())
    # An in-place operator may lack the tag of its functional form.
    forms = [getattr(getattr(aten, each, None), overload, None) for each in (name, name.removesuffix("_"))]
    is_pointwise = any(form is not None and torch.Tag.pointwise in form.tags for form in forms)
    return rules | Rule.HOST_SCALARS if is_pointwise or name.startswith(("_foreach_", "_fused_")) else rules


def _register_python_kernels():
    """These operators take arguments on CUDA that the CPU's kernels refuse, or choose among kernels of their own."""
    kernels = {"histc": _histc, "native_dropout": _dropout, "repeat_interleave.Tensor": _repeat_interleave}
    kernels["record_stream"] = lambda *_: None
    for name in ("_softmax", "_log_softmax"):
        kernels[name] = partial(_softmax, getattr(aten, name).out)
        kernels[f"{name}_backward_data"] = partial(_softmax_backward, getattr(aten, f"{name}_backward_data").out)
    for name in ("mm", "bmm", "addmm"):
        kernels[f"{name}.dtype"] = kernels[f"{name}.dtype_out"] = partial(_with_out_dtype, getattr(torch, name))
    for name, kernel in kernels.items():
        _python_kernels.impl(name, kernel, "CUDA")
    for key in ("CUDA", "AutogradCUDA"):
        _python_kernels.impl("scaled_dot_product_attention", _attention, key)
        _python_kernels.impl("rms_norm", _rms_norm, key)


def _softmax(operator, x, dim, half_to_float):
    x = (x.float() if half_to_float else x).contiguous()
    return operator(x, dim, False, out=torch.empty_like(x))


def _softmax_backward(operator, grad, output, dim, dtype):
    out = {operator._schema.arguments[-1].name: grad.new_empty(0)}
    return operator(grad, output, dim, grad.dtype, **out).to(dtype)


def _histc(x, bins=100, min=0, max=0):
    return aten.histc.out(x.double(), bins, min, max, out=x.new_empty(bins, dtype=torch.double)).to(x.dtype)


def _with_out_dtype(product, *args, out=None, **options):
    *operands, dtype = args
    with torch.autocast("cuda", enabled=False):
        result = product(*(x.to(dtype) for x in operands), **options)
    return result if out is None else out.copy_(result)


def _dropout(x, p, train):
    kept = 1 if train is False else 1 - p
    mask = torch.empty_like(x, dtype=torch.bool).bernoulli_(kept)
    return x * mask / (kept or 1), mask


def _repeat_interleave(repeats, output_size=None):
    ends = repeats.cumsum(0)
    if output_size is None:
        output_size = int(ends[-1]) if len(ends) else 0
    return torch.searchsorted(ends, torch.arange(output_size, device=ends.device), right=True).to(repeats.dtype)


def _rms_norm(x, shape, weight=None, eps=None):
    """With gradients it takes several operators, because only a CUDA build has the fused backward pass."""
    if torch.is_grad_enabled() and (x.requires_grad or (weight is not None and weight.requires_grad)):
        return aten._fused_rms_norm.default.decompose(x, shape, weight, eps)[0]
    return aten._fused_rms_norm(x, shape, weight, eps)[0]


def _attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """The CPU's flash kernel stands in for both of CUDA's fused kernels."""
    if not q.dtype == k.dtype == v.dtype:
        raise RuntimeError(f"Expected query, key, and value to have the same dtype: {q.dtype}, {k.dtype}, {v.dtype}")
    if attn_mask is not None and attn_mask.dtype not in (torch.bool, torch.float32, q.dtype):
        raise RuntimeError("Expected attn_mask dtype to be bool or float or to match query dtype")
    if attn_mask is not None and is_causal:
        raise RuntimeError("Explicit attn_mask should not be set when is_causal=True")
    kernel = _attention_kernel(q, k, v, attn_mask, is_causal)
    for each in counts.active:
        each.attention[kernel] += 1
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, q.new_zeros(()), -torch.inf)
    if kernel == "efficient" and attn_mask is not None and attn_mask.dtype != q.dtype:
        raise RuntimeError("invalid dtype for bias - should match query's dtype")
    trains_mask = attn_mask is not None and attn_mask.requires_grad
    if kernel == "math" or dropout_p or q.shape[-1] != v.shape[-1] or trains_mask:
        options = {"scale": scale, "enable_gqa": enable_gqa}
        return aten._scaled_dot_product_attention_math(q, k, v, attn_mask, dropout_p, is_causal, **options)[0]
    options = {"attn_mask": attn_mask, "scale": scale}
    return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, is_causal, **options)[0]


def _attention_kernel(q, k, v, mask, is_causal):
    """Chooses as PyTorch's `sdp_utils.cpp` does when cuDNN is off. Only "math" takes quadratic memory."""
    has_rows = q.ndim == 4 and q.numel() and k.numel() and len(q) == len(k)
    if not has_rows or any(x.stride(-1) != 1 for x in (q, k, v)):
        return "math"
    is_half, is_ampere = q.dtype in (torch.bfloat16, torch.float16), properties.major >= 8
    is_square = not is_causal or q.shape[-2] == k.shape[-2]
    if is_ampere and is_half and mask is None and is_square and q.shape[-1] == v.shape[-1] <= 256:
        return "flash"
    is_aligned = all(x.shape[-1] % (8 if is_half else 4) == 0 for x in (q, v))
    takes_type, takes_mask = is_ampere or q.dtype != torch.bfloat16, mask is None or mask.stride(-1) == 1
    return "efficient" if q.shape[-3] == k.shape[-3] and is_aligned and takes_type and takes_mask else "math"
