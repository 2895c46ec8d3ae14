"""Capturing CUDA graphs quickly, without leaving memory behind or touching the random state."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

_CAPTURING = threading.Lock()  # PyTorch allows one capture at a time.


@contextmanager
def _on(stream: torch.cuda.Stream) -> Iterator[None]:
    current = torch.cuda.current_stream(stream.device)
    stream.wait_stream(current)
    try:
        with torch.cuda.device(stream.device), torch.cuda.stream(stream):
            yield
    finally:
        current.wait_stream(stream)


def _capture(work: Callable[[], Tensor], stream: torch.cuda.Stream, pool: Any) -> tuple[torch.cuda.CUDAGraph, Tensor]:
    """`torch.cuda.graph` would also empty the allocator's cache, which stalls."""
    graph, generator = torch.cuda.CUDAGraph(), torch.cuda.default_generators[stream.device.index]
    with _CAPTURING, _on(stream):
        # A capture locks the random state that it finds, against other threads' sampling too. So it finds a copy.
        state = generator.graphsafe_get_state()
        generator.graphsafe_set_state(generator.clone_state())
        try:
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        finally:
            generator.graphsafe_set_state(state)
        try:
            return graph, work()
        finally:
            graph.capture_end()


class Recorder:
    """A stream and a memory pool, for one graph at a time.

    cuBLAS keeps a workspace for each stream, and PyTorch frees a pool only when memory runs out. So recorders are lent
    and returned, and there are only as many as there have been answers at once.
    """

    def __init__(self, device: torch.device) -> None:
        self.is_sound = True
        self._stream = torch.cuda.Stream(device)
        self._pool_keeper, _ = _capture(lambda: torch.zeros(1, device=device), torch.cuda.Stream(device), None)

    def warm_up(self, work: Callable[[], Tensor]) -> Tensor:
        """Run `work` where it will be captured, so that whatever it sets up on first use is there.

        Drop the last graph first: newer PyTorch frees the stream's workspace along with it.
        """
        with _on(self._stream):
            return work()

    def capture(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """`work` is not run until the result is called."""
        self.is_sound = False  # A failure may leave the pool in use.
        graph, result = _capture(work, self._stream, self._pool_keeper.pool())
        self.is_sound = True

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


_IDLE: defaultdict[torch.device, list[Recorder]] = defaultdict(list)


@contextmanager
def borrowed_recorder(device: torch.device) -> Iterator[Recorder]:
    idle = _IDLE[device]
    try:
        recorder = idle.pop()
    except IndexError:
        recorder = Recorder(device)
    try:
        yield recorder
    finally:
        if recorder.is_sound:
            idle.append(recorder)
