"""Two simulated CUDA devices for a CPU build of PyTorch 2.13. Import it before torch, or run `tests/gpu --simulated`.

Tensors report `cuda:0` or `cuda:1`, and CUDA's own autocast runs. Each kernel checks CUDA's rules for devices and
generators, and then runs the CPU's kernel. New memory holds NaN, and a full device raises `OutOfMemoryError`.

The simulator counts kernel launches, host synchronisations and bytes. It does not simulate time, streams, NCCL, Triton,
a kernel's workspace, fragmentation or a GPU's rounding, so it does not replace a run on a real GPU.

`SIMULATED_GPUS` sets the number of devices. TRL's own trainers need it to be 1, or they use `DataParallel`.
"""

from . import library  # isort: skip. It must load before torch
from . import operators, torch_cuda
from .counts import counting
from .library import sizes_only
from .torch_cuda import properties

__all__ = ["counting", "library", "properties", "sizes_only"]

operators.register()
torch_cuda.replace()
