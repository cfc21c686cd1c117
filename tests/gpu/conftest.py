import pytest

from tests import pretend


@pytest.fixture
def machine(request):
    """One pretend GPU, for tests that read its tally or count on its faults."""
    if request.config.getoption("--gpu"):
        pytest.skip("It needs the pretend GPU.")
    with pretend.gpus(1) as machine:
        yield machine


@pytest.fixture
def gpu(request):
    """A pretend GPU or, with --gpu, a real one."""
    if not request.config.getoption("--gpu"):
        request.getfixturevalue("machine")
