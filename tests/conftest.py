import itertools
import os
import signal
import sys

import pytest
from hypothesis import settings

import fedrt
from fedrt.base.streams import seed_globals
from fedrt.launcher import cli

# Tests run side by side, where threads would only spin against each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="use real GPUs in place of pretend ones")


def pytest_configure(config):
    # Most tests fork their ranks, which torch forbids wherever it sees a GPU.
    if not config.getoption("--gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["FEDRT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def same_draws():
    """A test's random weights and data must not depend on which tests ran before it."""
    seed_globals("tests")


@pytest.fixture
def train(tmp_path):
    """`fedrt.run`, quietly, in one process and into a new folder, unless told otherwise."""
    folders = (tmp_path / f"run{number}" for number in itertools.count())

    def train(source=None, /, **settings):
        return fedrt.run(source, **{"workers": 0, "quiet": True, "out": next(folders)} | settings)

    return train


@pytest.fixture
def fedrt_command(monkeypatch, capsys, tmp_path):
    """Runs the command line in this process. Returns its status, output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["fedrt", *map(str, words)])
        status = 0
        try:
            cli.main()
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run
