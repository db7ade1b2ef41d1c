"""Clocks, peak memory and the machine's own rate, for the benchmarks."""

import platform
import resource
import sys
import time

import torch

CUDA = torch.cuda.is_available()
DEVICE = "cuda" if CUDA else "cpu"


def now() -> float:
    if CUDA:
        torch.cuda.synchronize()
    return time.perf_counter()


def precision():
    """bf16 on a GPU and float32 on a CPU, for every side alike."""
    return torch.autocast("cuda", torch.bfloat16, enabled=CUDA)


def peak_mb() -> float:
    if CUDA:
        return torch.cuda.max_memory_allocated() / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def resting_mb() -> float:
    import psutil

    return (torch.cuda.memory_allocated() if CUDA else psutil.Process().memory_info().rss) / 1e6


def machine() -> str:
    device = torch.cuda.get_device_name() if CUDA else f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    return f"{device}, torch {torch.__version__}"


def matmul_rate() -> float:
    size = 8192 if CUDA else 1536
    matrix, times = torch.randn(size, size, device=DEVICE, dtype=torch.bfloat16 if CUDA else torch.float32), []
    for _ in range(10):
        started = now()
        matrix @ matrix
        times.append(now() - started)
    return 2 * size**3 / min(times)
