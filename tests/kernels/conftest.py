import pytest

from fedrt.engine.kernels import obstacle


@pytest.fixture(autouse=True)
def working_compiler():
    if reason := obstacle():
        pytest.skip(reason)
