import pytest

from fedrt.engine.kernels import obstacle


@pytest.fixture
def compiler():
    if reason := obstacle():
        pytest.skip(reason)
