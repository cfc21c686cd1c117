"""The `engine.*` settings."""

from typing import Literal

from pydantic import Field

from fedrt.base.options import Part


class EngineOptions(Part):
    """What is left open here is chosen at the start, and pinned in the saved configuration."""

    name: Literal["auto", "stacked", "sequential"] = "auto"
    stack: int | None = Field(None, ge=1)
    """The most clients that a worker takes at once, and that the stacked engine steps together."""
    kernel: Literal["auto", "c", "torch"] = "auto"
    """Whether a stack on a CPU runs on compiled kernels or on PyTorch's operators."""
    graphs: bool = True
    """Whether a GPU replays the steps of built-in rules and models. It changes no result."""
    threads: int | None = Field(None, ge=1, le=1024)
    """Threads of each process; by default a worker's share of the cores."""
