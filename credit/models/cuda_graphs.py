"""Replays a function's GPU work in one launch, in place of its thousands."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: Tensor


class CudaGraphs:
    """`function`, with a CUDA graph for each shape of its first input. The result is valid until the next call.

    Whatever else the function reads must stay at its address, and running it twice must do no harm.
    """

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self._function = function
        self._recordings: dict[torch.Size, _Recording] = {}
        self._memory_pool = torch.cuda.graph_pool_handle()

    def __call__(self, *inputs: Tensor) -> Tensor:
        shape = inputs[0].shape
        if shape not in self._recordings:
            self._recordings[shape] = self._record([tensor.clone() for tensor in inputs])
        recording = self._recordings[shape]
        for recorded, given in zip(recording.inputs, inputs, strict=True):
            recorded.copy_(given)
        recording.graph.replay()
        return recording.output

    def _record(self, inputs: list[Tensor]) -> _Recording:
        with torch.cuda.device_of(inputs[0]):
            self._function(*inputs)  # compiling and tuning cannot be recorded
            graph = torch.cuda.CUDAGraph()
            # NCCL's watchdog thread goes on using CUDA meanwhile.
            with torch.cuda.graph(graph, self._memory_pool, capture_error_mode="thread_local"):
                output = self._function(*inputs)
        return _Recording(graph, inputs, output)
