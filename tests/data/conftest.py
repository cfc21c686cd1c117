import pytest

from fedrt.data import choose


@pytest.fixture(scope="session")
def load():
    def load(path=None, name="file", regression=False, seed=0, **options):
        return choose(name)(name=name, path=path, **options).load(seed, regression)

    return load
