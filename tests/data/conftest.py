import pytest

from fedrt.data import choose
from fedrt.data.targets import Wanted


@pytest.fixture(scope="session")
def load():
    def load(path=None, name="file", regression=False, seed=0, target=None, **options):
        source = choose(name)(name=name, path=path, **options)
        return source.open(seed)(Wanted(target)) if target else source.load(seed, regression)

    return load
