"""What `auto` means: a pure function of the configuration, the model and the hardware's totals."""

import math

from fedrt.engine.engine import CPU_TEST_BATCH, Engine
from fedrt.engine.options import EngineOptions

# A stack should stay in a CPU's cache; on a GPU it only has to fit.
STACK_WEIGHTS = {"cpu": 1_000_000, "cuda": 200_000_000}
# A chain of kernels takes its clients one by one, so a larger stack only saves messages and Python.
CHAIN_WEIGHTS = 6_000_000
# However small the model, every client in a stack brings its own batches and state.
MOST_CLIENTS = 256
# Of examples that are read from the user's dataset at one time.
READ_BYTES = {"cpu": 1 << 25, "cuda": 1 << 27}
# A GPU's step with less arithmetic than this is mostly launches, so dividing it gains nothing.
BUSY_FLOPS = 2e9
# A test batch takes at most this share of a GPU's memory, and so many examples.
TEST_SHARE, LARGEST_TEST_BATCH = 1 / 16, 8192
# In a CPU's test batch. A language model gives millions for each example.
MOST_TEST_OUTPUTS = 1 << 24


def choose(
    engine: Engine, device: str, cohort: int, batch_size: int, workers: int, threads: int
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
        if lazy := engine.dataset.lazy:
            fits = READ_BYTES[device] // (batch_size * lazy.example_bytes)
            largest = min(largest, max(fits, 1))
        if device == "cuda":
            busy = cohort * engine.flops.of_step(batch_size) / BUSY_FLOPS
            workers = min(workers, max(int(busy), 1))
        # The same number of equal stacks for every worker.
        stack = math.ceil(cohort / (workers * math.ceil(cohort / workers / largest)))
    chosen = EngineOptions(
        name="stacked" if architecture.stacks else "sequential",
        stack=options.stack or stack,
        kernel="c" if on_cpu and engine.compiled else "torch",
        graphs=options.graphs,
        threads=options.threads or threads,
    )
    return chosen, notes


def choose_test_batch(engine: Engine, gpu_bytes: int | None) -> int:
    """A power of two on a GPU, so that nearly equal ones agree."""
    lazy = engine.dataset.lazy
    room = READ_BYTES["cpu" if gpu_bytes is None else "cuda"]
    readable = max(room // lazy.example_bytes, 1) if lazy else LARGEST_TEST_BATCH
    if gpu_bytes is None:
        fitting = max(MOST_TEST_OUTPUTS // engine.loss.criterion.outputs[0].numel(), 1)
        return min(CPU_TEST_BATCH, readable, fitting)
    fits = min(max(int(gpu_bytes * TEST_SHARE / engine.flops.bytes_an_example()), 1), readable)
    return min(1 << fits.bit_length() - 1, LARGEST_TEST_BATCH)
