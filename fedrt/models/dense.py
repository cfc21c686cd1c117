"""Networks of linear layers, for features of any shape."""

import math
from typing import ClassVar

from torch import nn

from fedrt.data.dataset import Dataset
from fedrt.models.layers import chain
from fedrt.models.model import Model


class Linear(Model):
    hidden: ClassVar[tuple[int, ...]] = ()
    batch_norm: ClassVar[bool] = False

    def _create(self, dataset: Dataset) -> nn.Module:
        if dataset.vocabulary is not None:
            raise self._misfit("numbers", dataset, "Use model=char_lstm or model=sent_lstm.")
        layers: list[nn.Module] = [nn.Flatten()]
        features = math.prod(dataset.shape)
        for width in self.hidden:
            norm = [nn.BatchNorm1d(width)] if self.batch_norm else []
            layers += [nn.Linear(features, width), *norm, nn.ReLU()]
            features = width
        return chain(*layers, nn.Linear(features, dataset.outputs))


class Mlp(Linear):
    hidden = (200, 200)


class NormalisedMlp(Mlp):
    batch_norm = True
