"""The convolutional networks of FedZoo-Bench and FedBench."""

from abc import abstractmethod
from typing import ClassVar

from pydantic import Field
from torch import nn

from fedrt.data.dataset import Dataset
from fedrt.models.layers import Residual, chain
from fedrt.models.model import Model, Scheme

RESNET_BLOCKS = {
    "resnet18": (2, 2, 2, 2),
    "resnet34": (3, 4, 6, 3),
    "resnet50": (3, 4, 6, 3),
    "resnet101": (3, 4, 23, 3),
    "resnet152": (3, 8, 36, 3),
}
VGG_CONVOLUTIONS = {
    "vgg11": (1, 1, 2, 2, 2),
    "vgg13": (2, 2, 2, 2, 2),
    "vgg16": (2, 2, 3, 3, 3),
    "vgg19": (2, 2, 4, 4, 4),
}

Layers = list[nn.Module]


class ImageModel(Model):
    def _create(self, dataset: Dataset) -> nn.Module:
        shape, least = dataset.shape, self._least_side()
        if dataset.vocabulary is not None or len(shape) not in (2, 3) or min(shape[-2:]) < least:
            needs = f"images of shape [channels, height, width], at least {least} pixels a side"
            other = "mlp" if dataset.vocabulary is None else "char_lstm or model=sent_lstm"
            raise self._misfit(needs, dataset, f"Use model={other}.")
        side = min(shape[-2:])
        if len(shape) == 2:
            return chain(nn.Unflatten(1, (1, shape[0])), *self._layers(1, side, dataset.outputs))
        return chain(*self._layers(shape[0], side, dataset.outputs))

    def _least_side(self) -> int:
        return 1

    @abstractmethod
    def _layers(self, channels: int, side: int, outputs: int) -> Layers: ...


class LeNet5(ImageModel):
    usual_head = 2
    widths: ClassVar[tuple[int, int, int, int]] = (6, 16, 120, 84)

    def _least_side(self) -> int:
        return 16

    def _layers(self, channels: int, side: int, outputs: int) -> Layers:
        first, second, third, fourth = self.widths
        return [
            *(nn.Conv2d(channels, first, 5), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(first, second, 5), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.LazyLinear(third), nn.ReLU()),
            *(nn.Linear(third, fourth), nn.ReLU(), nn.Linear(fourth, outputs)),
        ]


class WideLeNet5(LeNet5):
    widths = (18, 48, 360, 252)


class SmallLeNet5(LeNet5):
    usual_head = 1

    def _layers(self, channels: int, side: int, outputs: int) -> Layers:
        return [
            *(nn.Conv2d(channels, 10, 5), nn.MaxPool2d(2), nn.ReLU()),
            *(nn.Conv2d(10, 20, 5), nn.MaxPool2d(2), nn.ReLU()),
            *(nn.Flatten(), nn.LazyLinear(50), nn.ReLU(), nn.Linear(50, outputs)),
        ]


class ResNet9(ImageModel):
    def _least_side(self) -> int:
        return 8

    def _layers(self, channels: int, side: int, outputs: int) -> Layers:
        def unit(before: int, after: int) -> Layers:
            return [nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU()]

        def residual(width: int) -> nn.Module:
            return Residual(chain(*unit(width, width), *unit(width, width)))

        return [
            *unit(channels, 64),
            *(*unit(64, 128), nn.MaxPool2d(2), residual(128)),
            *(*unit(128, 256), nn.MaxPool2d(2)),
            *(*unit(256, 512), nn.MaxPool2d(2), residual(512)),
            # Images under 32 pixels have fewer than four left by now.
            *(nn.MaxPool2d(min(4, side // 8)), nn.Flatten(), nn.LazyLinear(outputs)),
        ]


class ResNet(ImageModel):
    """He et al. (2016), in the form for CIFAR: a 3x3 stem and no max-pool."""

    def _layers(self, channels: int, side: int, outputs: int) -> Layers:
        block = _basic if self.name in ("resnet18", "resnet34") else _bottleneck
        layers = [*_normalised(channels, 64, 3), nn.ReLU()]
        before = 64
        for stage, blocks in enumerate(RESNET_BLOCKS[self.name]):
            for index in range(blocks):
                stride = 2 if stage > 0 and index == 0 else 1
                branch, after = block(before, 64 << stage, stride)
                reshapes = stride > 1 or before != after
                shortcut = chain(*_normalised(before, after, 1, stride)) if reshapes else None
                layers += [Residual(chain(*branch), shortcut), nn.ReLU()]
                before = after
        return [*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(before, outputs)]


def _normalised(before: int, after: int, kernel: int, stride: int = 1) -> Layers:
    convolution = nn.Conv2d(before, after, kernel, stride, padding=kernel // 2, bias=False)
    return [convolution, nn.BatchNorm2d(after)]


def _basic(before: int, width: int, stride: int) -> tuple[Layers, int]:
    return [*_normalised(before, width, 3, stride), nn.ReLU(), *_normalised(width, width, 3)], width


def _bottleneck(before: int, width: int, stride: int) -> tuple[Layers, int]:
    branch = [
        *(*_normalised(before, width, 1), nn.ReLU()),
        *(*_normalised(width, width, 3, stride), nn.ReLU()),
        *_normalised(width, 4 * width, 1),
    ]
    return branch, 4 * width


class Vgg(ImageModel):
    init: Scheme = "fedbench"
    """How the first weights are drawn. PyTorch's own draw lets the signal fade in a deep VGG."""
    batch_norm: bool = False
    """Whether BatchNorm follows each convolution."""

    usual_head = 3

    def _layers(self, channels: int, side: int, outputs: int) -> Layers:
        layers: Layers = []
        for width, count in zip((64, 128, 256, 512, 512), VGG_CONVOLUTIONS[self.name], strict=True):
            for _ in range(count):
                norm = [nn.BatchNorm2d(width)] if self.batch_norm else []
                layers += [nn.Conv2d(channels, width, 3, padding=1), *norm, nn.ReLU()]
                channels = width
            # Images under 32 pixels are down to one before the last stage.
            if side > 1:
                layers.append(nn.MaxPool2d(2))
                side //= 2
        return [
            *layers,
            *(nn.Flatten(), nn.Dropout(0.5), nn.LazyLinear(512), nn.ReLU()),
            *(nn.Dropout(0.5), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, outputs)),
        ]

    def _draw_as_fedbench(self, layer: nn.Module) -> None:
        if isinstance(layer, nn.Conv2d) and layer.bias is not None:
            nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
            nn.init.zeros_(layer.bias)


class NumberedCnn(ImageModel):
    """FedBench's network, which has no activation between its convolutions."""

    def _depth(self) -> int:
        return int(self.name[-1])

    def _least_side(self) -> int:
        return 2 * self._depth() + 2

    def _layers(self, channels: int, side: int, outputs: int) -> Layers:
        widths = (channels, 32, 64, 128, 256)
        return [
            *(nn.Conv2d(widths[n], widths[n + 1], 3) for n in range(self._depth())),
            *(nn.MaxPool2d(2), nn.Dropout(0.25), nn.Flatten()),
            *(nn.LazyLinear(128), nn.ReLU(), nn.Dropout(0.5), nn.Linear(128, outputs)),
        ]


class Cnn(NumberedCnn):
    depth: int = Field(2, ge=1, le=4)
    """The number of convolutions."""

    def _depth(self) -> int:
        return self.depth
