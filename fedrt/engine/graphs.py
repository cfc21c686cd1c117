"""CUDA graphs, whose replay costs neither Python nor a launch for each kernel."""

import contextlib
import gc
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from fedrt.engine.plan import Shape

FAILED = "Some steps run without CUDA graphs"


class CudaGraphs:
    """All capture into one memory pool, which is safe because steps never overlap.

    They are dropped only together, and before the next capture: in torch 2.14, ending any graph
    frees the cuBLAS workspace that the others on its stream use.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream = device, torch.cuda.Stream()
        self.captured: dict[Hashable, dict[Shape, torch.cuda.CUDAGraph]] = {}
        self.refused: set[Hashable] = set()
        self.drop()

    def drop(self) -> None:
        self.captured.clear()
        # A pool lives only while some graph uses it.
        self.pool = torch.cuda.graph_pool_handle()

    def capture(
        self, kind: Hashable, step: Callable[[Shape], None], shapes: Sequence[Shape]
    ) -> None:
        """Takes a real step of each shape first. After a failure, this kind goes without."""
        # An earlier run's graphs may still wait for the collector.
        gc.collect()
        # Warm-up and capture share a stream, and it may not be the default one.
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            for shape in shapes:
                step(shape)
            self.stream.synchronize()
            torch.cuda.empty_cache()
            try:
                self.captured[kind] = {shape: self._record(step, shape) for shape in shapes}
                return
            except RuntimeError as error:
                cause = str(error).partition("\n")[0]
            self.refused.add(kind)
            self._recover()
        warnings.warn(f"{FAILED}, to the same results but more slowly: {cause}", stacklevel=1)

    def _record(self, step: Callable[[Any], object], argument: Any) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread makes CUDA calls of its own meanwhile.
        graph.capture_begin(self.pool, capture_error_mode="thread_local")
        try:
            step(argument)
        finally:
            self._end(graph)
        return graph

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # Before torch 2.13 the allocator would go on capturing. The call has had two names.
            for name in ("_cuda_endAllocateToPool", "_cuda_endAllocateCurrentStreamToPool"):
                with contextlib.suppress(Exception):
                    getattr(torch._C, name)(torch.cuda.current_device(), self.pool)
            raise

    def _recover(self) -> None:
        """Only a capture that ends well takes an older torch's generator out of the failed one."""
        self.drop()
        gc.collect()
        with contextlib.suppress(RuntimeError):
            self._record(lambda size: torch.zeros(size, device=self.device), 1)
        self.drop()
