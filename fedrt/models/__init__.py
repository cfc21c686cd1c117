"""Built-in networks and users' own, each sized for a dataset and checked against it."""

from typing import Any

from fedrt.base.errors import unknown
from fedrt.base.references import is_reference
from fedrt.data.dataset import Dataset
from fedrt.models import dense, images, text
from fedrt.models.external import TORCHVISION, Torchvision, UserModel
from fedrt.models.model import Model

__all__ = ["NAMES", "Model", "choose", "default_name"]

_BUILT_IN: dict[str, tuple[type[Model], str]] = {
    "linear": (dense.Linear, "One linear layer: logistic or linear regression"),
    "mlp": (dense.Mlp, "The FedAvg paper's perceptron, with two hidden layers of 200"),
    "mlp_bn": (dense.NormalisedMlp, "mlp with BatchNorm after each hidden layer"),
    "lenet5": (images.LeNet5, "LeNet-5, as in FedZoo-Bench"),
    "lenet5_wide": (images.WideLeNet5, "LeNet-5 at three times the width"),
    "lenet5_small": (images.SmallLeNet5, "Two convolutions and two linear layers"),
    "resnet9": (images.ResNet9, "ResNet-9 with BatchNorm, as in FedZoo-Bench"),
    **{
        name: (images.ResNet, f"ResNet-{name.removeprefix('resnet')} for small images")
        for name in images.RESNET_BLOCKS
    },
    **{
        name: (images.Vgg, f"VGG-{name.removeprefix('vgg')}, with or without BatchNorm")
        for name in images.VGG_CONVOLUTIONS
    },
    "cnn": (images.Cnn, "FedBench's convolutional network, of a chosen depth"),
    **{f"cnn{n}": (images.NumberedCnn, f"cnn of depth {n}") for n in range(1, 5)},
    "char_lstm": (text.CharLstm, "FedBench's next-character LSTM, of a chosen depth"),
    **{f"char_lstm{n}": (text.NumberedCharLstm, f"char_lstm of depth {n}") for n in range(1, 5)},
    "sent_lstm": (text.SentLstm, "FedBench's sentiment LSTM, on GloVe or a learned embedding"),
}

NAMES = {name: description for name, (_, description) in _BUILT_IN.items()}


def choose(name: Any) -> type[Model]:
    """The class that holds the options of the model `name`."""
    if isinstance(name, str) and name.startswith(TORCHVISION):
        return Torchvision
    if is_reference(name):
        return UserModel
    if name not in _BUILT_IN:
        raise unknown("model", name, NAMES)
    return _BUILT_IN[name][0]


def default_name(dataset: Dataset) -> str:
    if dataset.vocabulary is None:
        return "mlp"
    return "char_lstm" if text.predicts_next_token(dataset) else "sent_lstm"
