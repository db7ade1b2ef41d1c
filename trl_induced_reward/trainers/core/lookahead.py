"""Work for many steps done at once, which a fixed behavior policy allows."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

import torch

T = TypeVar("T")


class Lookahead(Generic[T]):
    """A buffer of at most `window` steps that never crosses a multiple of `period`.

    Windows depend on the step alone, so a resumed run makes the very batches that an unbroken one makes.
    `prepare(steps)` runs in the caller's thread and returns the job. With a device to `overlap_on`, the next
    window's job runs in another thread while this one is used, and whatever it raises is raised by `get`.
    """

    def __init__(self, window: int, period: int | None = None, overlap_on: torch.device | None = None) -> None:
        self._window, self._period, self._device = window, period, overlap_on
        self._ready: dict[int, T] = {}
        self._coming: Future[list[T]] | None = None

    def get(self, prepare: Callable[[range], Callable[[], list[T]]], step: int, max_steps: int) -> T:
        if step not in self._ready:
            steps = self._window_of(step, max_steps)
            coming, self._coming = self._coming, None
            self._ready = dict(zip(steps, coming.result() if coming else prepare(steps)(), strict=True))
            before_sync = self._period is not None and steps.stop % self._period == 0
            if self._device and steps.stop < max_steps and not before_sync:
                worker = ThreadPoolExecutor(1, initializer=_use, initargs=(self._device,))
                self._coming = worker.submit(prepare(self._window_of(steps.stop, max_steps)))
                worker.shutdown(wait=False)
        return self._ready.pop(step)

    def wait(self) -> None:
        """Return once the other thread is idle."""
        if self._coming is not None:
            self._coming.exception()

    def clear(self) -> None:
        self.wait()
        self._ready, self._coming = {}, None

    def _window_of(self, step: int, max_steps: int) -> range:
        period = self._period or max_steps
        synced = step - step % period
        start = step - (step - synced) % self._window
        return range(start, min(start + self._window, synced + period, max_steps))


def _use(device: torch.device) -> None:
    """A new thread's current device is the first, whatever its process's is."""
    if device.type != "cpu" and device.index is not None:
        torch.accelerator.set_device_index(device.index)
