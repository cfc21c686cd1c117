import numpy as np
import pytest

from fedrt import models
from fedrt.base.streams import seeded
from fedrt.data.dataset import Dataset, Examples


@pytest.fixture(scope="session")
def data():
    def make(shape, classes=10, targets=1, **facts):
        inputs = np.zeros((2, *shape), np.int32 if "vocabulary" in facts else np.float32)
        labels = np.zeros(2, np.int64) if classes else np.zeros((2, targets), np.float32)
        return Dataset(Examples(inputs, labels), Examples(inputs, labels), classes, **facts)

    return make


@pytest.fixture(scope="session")
def build():
    def make(name, dataset, seed=0, **options):
        """The module and the names of its head."""
        model = models.choose(name)(name=name, **options)
        with seeded(seed):
            module = model.build(dataset)
        return module, model.head_modules(module)

    return make
