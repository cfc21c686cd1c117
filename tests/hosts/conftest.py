import sys

import pytest

from tests.hosts.jobs import Launch, furnish, unbroken_state


@pytest.fixture
def launch():
    """Starts processes, and ends those that are left."""
    if sys.platform != "linux":
        pytest.skip("The tests fork their launchers.")
    started = []

    def start(*arguments, **options):
        started.append(Launch(*arguments, **options))
        return started[-1]

    yield start
    for own in started:
        own.close()


@pytest.fixture
def host(tmp_path):
    return furnish(tmp_path / "host")


@pytest.fixture(scope="session")
def first_host(tmp_path_factory):
    return furnish(tmp_path_factory.mktemp("first"))


@pytest.fixture(scope="session")
def unbroken(first_host):
    """The state that the job reaches in one process."""
    return unbroken_state(first_host)
