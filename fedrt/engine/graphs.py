"""Replays a step on a GPU as a CUDA graph, so that Python and kernel launches cost nothing."""

import warnings
from collections import Counter
from collections.abc import Callable, Sequence

import torch

from fedrt.engine.plan import Shape

# Capturing costs a few steps, so rarer shapes run as they are.
FEWEST_REPLAYS = 4


def run_steps(
    step: Callable[[Shape], None],
    shapes: Sequence[Shape],
    capture: Callable[[Callable[[], None]], Callable[[], None] | None],
) -> None:
    """A shape's first step runs as it is, which also warms it up; the others are replayed."""
    remaining = Counter(shapes)
    replays: dict[Shape, Callable[[], None] | None] = {}
    for shape in shapes:
        remaining[shape] -= 1
        if replay := replays.get(shape):
            replay()
            continue
        step(shape)
        if shape not in replays and remaining[shape] >= FEWEST_REPLAYS:
            replays[shape] = capture(lambda shape=shape: step(shape))  # type: ignore[misc]


class CudaGraphs:
    """Captures into one memory pool, which is safe because steps never overlap."""

    def __init__(self) -> None:
        self.stream = torch.cuda.Stream()
        self.pool = torch.cuda.graph_pool_handle()
        # A pool lives only while some graph uses it.
        self.newest: torch.cuda.CUDAGraph | None = None
        self.refused = False

    def run(self, step: Callable[[Shape], None], shapes: Sequence[Shape]) -> None:
        # Warm-up and capture share a stream, and it may not be the default one.
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            run_steps(step, shapes, self._capture)
        self.stream.synchronize()

    def _capture(self, step: Callable[[], None]) -> Callable[[], None] | None:
        if self.refused:
            return None
        graph = torch.cuda.CUDAGraph()
        try:
            # NCCL's watchdog thread makes CUDA calls of its own meanwhile.
            graph.capture_begin(self.pool, capture_error_mode="thread_local")
            try:
                step()
            finally:
                graph.capture_end()
        except RuntimeError as error:
            self.refused = True
            warnings.warn(f"Steps run without CUDA graphs: {error}", stacklevel=1)
            return None
        self.newest = graph
        return graph.replay
