"""What `auto` means: a pure function of the configuration, the model and the hardware's totals."""

import math

from fedrt.engine.engine import Engine
from fedrt.engine.options import EngineOptions

# A stack should stay in a CPU's cache; on a GPU it only has to fit.
STACK_WEIGHTS = {"cpu": 1_000_000, "cuda": 200_000_000}
# A chain of kernels takes its clients one by one, so a larger stack only saves messages and Python.
CHAIN_WEIGHTS = 6_000_000
# However small the model, every client in a stack brings its own batches and state.
MOST_CLIENTS = 256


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
        chained = on_cpu and architecture.chain(training=True)
        room = CHAIN_WEIGHTS if chained else STACK_WEIGHTS[device]
        largest = min(max(room // architecture.layout.size, 1), MOST_CLIENTS)
        # The same number of equal stacks for every worker.
        stack = math.ceil(cohort / (workers * math.ceil(cohort / workers / largest)))
    chosen = EngineOptions(
        name="stacked" if architecture.stacks else "sequential",
        stack=options.stack or stack,
        kernel="c" if on_cpu and engine.compiled else "torch",
        threads=options.threads or threads,
    )
    return chosen, notes
