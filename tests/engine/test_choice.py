import pytest
from torch import nn

from fedrt.engine.choice import choose, choose_test_batch
from tests.engine.zoo import CLASSES, make_engine


def wide(*middle):
    """Just over 400,000 weights."""
    return lambda: nn.Sequential(
        nn.Flatten(), nn.Linear(128, 3100), *middle, nn.Linear(3100, CLASSES)
    )


@pytest.mark.parametrize(
    ("device", "cohort", "workers", "stack"),
    [("cpu", 10, 2, 2), ("cpu", 2, 2, 1), ("cuda", 10, 2, 5), ("cuda", 1000, 1, 250)],
)
def test_stacks_fit_and_every_worker_gets_as_many(device, cohort, workers, stack):
    engine = make_engine(wide(nn.Tanh()), "auto")
    chosen, notes = choose(engine, device, cohort, 1000, workers, threads=3)
    assert (chosen.name, chosen.stack, chosen.threads, notes) == ("stacked", stack, 3, [])


def test_a_chain_of_kernels_takes_larger_stacks(compiler):
    engine = make_engine(wide(nn.ReLU()), "auto", double=False)
    chosen, _ = choose(engine, "cpu", cohort=50, batch_size=16, workers=2, threads=1)
    assert (chosen.kernel, chosen.stack) == ("c", 13)


@pytest.mark.parametrize(("batch_size", "stack"), [(10, 10), (200, 5), (1000, 2)])
def test_gpus_divide_a_cohort_only_as_far_as_each_stays_busy(batch_size, stack):
    """An example's step is 6 x 406,100 FLOP, so a cohort's is 0.24, 4.9 or 24 GFLOP."""
    engine = make_engine(wide(nn.Tanh()), "auto")
    assert choose(engine, "cuda", 10, batch_size, workers=8, threads=1)[0].stack == stack


@pytest.mark.parametrize(
    ("memory", "batch"), [(None, 125), (10**5, 1), (10**9, 1024), (80 * 10**9, 8192)]
)
def test_a_test_batch_fits_the_device(memory, batch):
    """An example makes 2 x 3,100 + 3 doubles, so 1,259 fit into a sixteenth of a gigabyte."""
    assert choose_test_batch(make_engine(wide(nn.Tanh()), "auto"), memory) == batch
