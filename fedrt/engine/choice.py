"""What `auto` means: a pure function of the configuration, the model and the hardware's totals."""

import math

from fedrt.engine.engine import Engine
from fedrt.engine.options import EngineOptions

# A stack should stay in a CPU's cache; on a GPU it only has to fit.
STACK_WEIGHTS = {"cpu": 1_000_000, "cuda": 200_000_000}


def choose(
    engine: Engine, device: str, cohort: int, workers: int, threads: int
) -> tuple[EngineOptions, list[str]]:
    """The engine's options with nothing left open, and what the user should know about them."""
    options, architecture = engine.options, engine.architecture("")
    notes = []
    if reason := engine.obstacles.get(""):
        notes.append(f"The model runs on the sequential engine, because it {reason}.")
    on_cpu = architecture.stacks and device == "cpu"
    if on_cpu and (reason := engine.kernel_obstacle):
        notes.append(f"Training runs on PyTorch's slower operators, because {reason}.")
    stack = 1
    if architecture.stacks:
        largest = max(STACK_WEIGHTS[device] // architecture.layout.size, 1)
        # The same number of equal stacks for every worker.
        stack = math.ceil(cohort / (workers * math.ceil(cohort / workers / largest)))
    chosen = EngineOptions(
        name="stacked" if architecture.stacks else "sequential",
        stack=options.stack or stack,
        kernel="c" if on_cpu and engine.compiled else "torch",
        threads=options.threads or threads,
    )
    return chosen, notes
