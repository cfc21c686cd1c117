import pytest
from torch import nn

from fedrt.engine.choice import choose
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
    chosen, notes = choose(engine, device, cohort, workers, threads=3)
    assert (chosen.name, chosen.stack, chosen.threads, notes) == ("stacked", stack, 3, [])


def test_a_chain_of_kernels_takes_larger_stacks(compiler):
    engine = make_engine(wide(nn.ReLU()), "auto", double=False)
    chosen, _ = choose(engine, "cpu", cohort=50, workers=2, threads=1)
    assert (chosen.kernel, chosen.stack) == ("c", 13)
