"""Compiles `device.cpp` with g++, once, and loads it."""

import ctypes
import hashlib
import os
import subprocess
import sys
from contextlib import contextmanager
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

SOURCE = Path(__file__).with_name("device.cpp")


def _compiled():
    if "torch" in sys.modules:
        raise ImportError("Import simulated_gpu before torch, which looks for CUDA only once.")
    torch_folder = Path(find_spec("torch").origin).parent
    if not version("torch").startswith("2.13.") or (torch_folder / "lib" / "libtorch_cuda.so").exists():
        raise ImportError(f"The simulated GPU needs a CPU build of torch 2.13, and {version('torch')} is installed.")
    digest = hashlib.sha256(SOURCE.read_bytes() + f"{version('torch')} {torch_folder}".encode()).hexdigest()[:12]
    path = SOURCE.with_name("__pycache__") / f"device-{digest}.so"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        unfinished = path.with_suffix(f".{os.getpid()}")  # several processes may compile at once
        compiling = ["-std=c++20", "-O1", "-DNDEBUG", "-shared", "-fPIC", "-w", f"-I{torch_folder}/include"]
        linking = [f"-L{torch_folder}/lib", f"-Wl,-rpath,{torch_folder}/lib", "-lc10", "-ltorch_cpu"]
        subprocess.run(["g++", *compiling, SOURCE, "-o", unfinished, *linking], check=True)
        unfinished.replace(path)
    return ctypes.CDLL(str(path))


native = _compiled()
device_count, warns, _sizes_only = (
    ctypes.c_int.in_dll(native, f"sim_{name}") for name in ("devices", "warns", "sizes_only")
)
capacity = ctypes.c_int64.in_dll(native, "sim_capacity")  # of each device, in bytes
used, peak = ((ctypes.c_int64 * 8).in_dll(native, f"sim_{name}") for name in ("used", "peak"))
listener = ctypes.c_void_p.in_dll(native, "sim_listener")
device_count.value = int(os.environ.get("SIMULATED_GPUS", 2))


@contextmanager
def sizes_only():
    """Within the block, large tensors are counted but not computed, so a model of real size shows its peak memory."""
    _sizes_only.value = 1
    try:
        yield
    finally:
        _sizes_only.value = 0
