"""Helpers for the tests that run on a GPU, real or simulated."""

import gc
import warnings
from contextlib import contextmanager

import pytest
import torch
from tiny import synced

ON_GPU = {"use_cpu": False, "bf16": None}  # the settings that a user gets by default
needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")


def synced_on_gpu(*args, **options):
    return synced(*args, **ON_GPU | options)


def counting():
    """Only for tests that are marked `simulated`."""
    import simulated_gpu

    return simulated_gpu.counting()


@contextmanager
def host_waits():
    """Yields a list. After the block, it names the line of code of each time that the host waited for the device."""
    waits = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits += [f"{each.filename}:{each.lineno}" for each in caught if "called a synchronizing" in str(each.message)]


@contextmanager
def memory_left(size):
    """Within the block, the device has only `size` bytes more to give."""
    gc.collect()
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + size) / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
