"""Capturing CUDA graphs quickly, and without leaving memory behind."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


class Recorder:
    """Holds one graph at a time, and hands its memory on to the next.

    cuBLAS keeps a workspace for each stream for good, and PyTorch frees a graph's memory only when it runs out. So
    recorders are lent and returned, and there are only as many as there have been answers at once.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._graph: torch.cuda.CUDAGraph | None = None

    @contextmanager
    def _aside(self) -> Iterator[None]:
        current = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(current)
        try:
            with torch.cuda.device(self._stream.device), torch.cuda.stream(self._stream):
                yield
        finally:
            current.wait_stream(self._stream)

    def rehearse(self, work: Callable[[], Tensor]) -> Tensor:
        """Run `work` where it will be captured, so that whatever it sets up on first use is there."""
        with self._aside():
            return work()

    def capture(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """`work` is not run. `torch.cuda.graph` would also empty the allocator's cache, which stalls."""
        graph, earlier, self._graph = torch.cuda.CUDAGraph(), self._graph, None
        with self._aside():
            graph.capture_begin(pool=earlier and earlier.pool(), capture_error_mode="thread_local")
            try:
                result = work()
            finally:
                graph.capture_end()
        self._graph = graph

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
        idle.append(recorder)
