"""Replaces the functions of `torch.cuda` that need a CUDA build."""

import ctypes
import warnings
from contextlib import nullcontext, suppress
from types import SimpleNamespace

import torch

from .library import capacity, device_count, native, peak, used, warns

# A test can set `major` to 7 for a GPU without bfloat16, such as a T4 or a V100.
properties = SimpleNamespace(name="Simulated H100", major=9, minor=0, total_memory=80 * 10**9)
vars(properties).update(multi_processor_count=132, memory_clock_rate=2619000, memory_bus_width=5120)


def replace():
    with suppress(ImportError), warnings.catch_warnings():
        import bitsandbytes  # noqa: F401  Imported later, it would look for its CUDA library.

    capacity.value = properties.total_memory
    functions = {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "_lazy_init": _nothing,
        "_lazy_call": lambda call, **_: call(),
        "device_count": lambda: device_count.value,
        "current_device": _index,
        "set_device": lambda device: native.sim_exchange_device(_index(device)),
        "_exchange_device": native.sim_exchange_device,
        "_maybe_exchange_device": native.sim_exchange_device,
        "get_device_properties": lambda device=None: properties,
        "is_bf16_supported": lambda including_emulation=True: including_emulation or properties.major >= 8,
        "synchronize": _nothing,
        "set_sync_debug_mode": lambda mode: setattr(warns, "value", mode not in (0, "default")),
        "is_current_stream_capturing": lambda: False,
        "Stream": _Stream,
        "Event": _Stream,
        "current_stream": lambda device=None: _Stream(),
        "default_stream": lambda device=None: _Stream(),
        "stream": lambda stream: nullcontext(),
        "empty_cache": _nothing,
        "mem_get_info": lambda device=None: (capacity.value - used[_index(device)], capacity.value),
        "memory_stats": _memory_stats,
        "reset_peak_memory_stats": _reset_peak,
        "set_per_process_memory_fraction": _limit_memory,
    }
    vars(torch.cuda).update(functions)
    for module in (torch.cuda.memory, torch.cuda.random):
        vars(module).update({name: function for name, function in functions.items() if hasattr(module, name)})
    torch.cuda.default_generators = tuple(map(_generator, range(device_count.value)))
    torch.accelerator.empty_cache = torch.accelerator.memory.empty_cache = _nothing
    torch.UntypedStorage.__new__, torch.UntypedStorage.resize_ = _new_storage, _resize_storage
    torch.Event, torch.Tensor.record_stream = _Stream, _nothing


def _nothing(*args, **kwargs):
    return None


class _Stream:
    """A stream or an event. Every kernel has finished when its call returns, so there is nothing to wait for."""

    __init__ = wait_stream = wait_event = synchronize = record = wait = _nothing
    device = torch.device("cuda", 0)

    def query(self):
        return True

    def record_event(self, event=None):
        return _Stream()


def _index(device=None):
    if not (device is None or isinstance(device, int)):
        if torch.device(device).type != "cuda":
            raise ValueError(f"Expected a cuda device, but got: {device}")
        device = torch.device(device).index
    return native.sim_exchange_device(-1) if device is None else device


def _memory_stats(device=None):
    sizes = {"current": used[_index(device)], "peak": peak[_index(device)]}
    kinds = ("allocated", "reserved", "active")
    return {f"{kind}_bytes.all.{name}": size for kind in kinds for name, size in sizes.items()}


def _reset_peak(device=None):
    peak[_index(device)] = used[_index(device)]


def _limit_memory(fraction, device=None):
    capacity.value = int(fraction * properties.total_memory)


def _generator(index):
    generator = torch.Generator(f"cuda:{index}")
    native.sim_set_default_generator(index, ctypes.c_void_p(generator._cdata))
    return generator


def _new_storage(cls, *args, device=None, **kwargs):
    if device is None or torch.device(device).type != "cuda":
        return torch._C.StorageBase.__new__(cls, *args, **kwargs, **({} if device is None else {"device": device}))
    return torch.empty(args or 0, dtype=torch.uint8, device=device).untyped_storage()


def _resize_storage(storage, size, resize=torch.UntypedStorage.resize_):
    """FSDP2 frees and regains memory in this way. Here a storage only grows."""
    if storage.device.type != "cuda":
        return resize(storage, size)
    torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).resize_(size)
    return storage
