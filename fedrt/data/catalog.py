"""The built-in sets: where they are published, and how their images are normalised."""

from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Remote:
    url: str
    checksum: str
    """MD5 or SHA-256, whichever the publisher gives."""

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


@dataclass(frozen=True)
class Known:
    description: str = ""
    classes: int | None = None
    shape: tuple[int, ...] = ()
    """Channels, height and width. The last two are 0 where the set has no fixed size."""
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    """The normalisation, on the scale of 0 to 1. It is FedZoo-Bench's, except for FEMNIST."""
    remotes: tuple[Remote, ...] = ()
    places: tuple[str, ...] = ()
    """Where torchvision or the archive puts the set, in a folder that may hold others too."""
    by_hand: str = ""
    """What to tell the user where the set may not be downloaded for them."""
    defaults: dict[str, Any] = field(default_factory=dict)
    labels: dict[str, int] = field(default_factory=dict)
    """The names, other than the usual ones, that publishers give labels, with their classes."""

    def labelled_by(self, label: str | list[str] | None) -> "Known":
        """The set's number of classes holds for its own label alone."""
        if isinstance(label, list):
            return replace(self, classes=None)
        if label is None or label.lower() in ("label", "labels", "y"):
            return self
        return replace(self, classes=self.labels.get(label.lower()))


def _idx(site: str, *checksums: str) -> tuple[Remote, ...]:
    names = [f"{s}-{k}-ubyte.gz" for s in ("train", "t10k") for k in ("images-idx3", "labels-idx1")]
    return tuple(Remote(site + n, md5) for n, md5 in zip(names, checksums, strict=True))


_CIFAR = "https://www.cs.toronto.edu/~kriz/"
_SVHN = "http://ufldl.stanford.edu/housenumbers/"
_USPS = "https://www.csie.ntu.edu.tw/~cjlin/libsvmtools/datasets/multiclass/"
_TFF = "https://storage.googleapis.com/tff-datasets-public/"
MNIST_PIXELS = (0.1307,), (0.3081,)
_HALF = (0.5,), (0.5,)

SETS = {
    "digits": Known(
        "1,797 handwritten digits of 8x8 that come with scikit-learn; needs no download",
        *(10, (1, 8, 8), (0.3,), (0.38,)),
    ),
    "mnist": Known(
        "70,000 handwritten digits of 28x28",
        *(10, (1, 28, 28), *MNIST_PIXELS),
        remotes=_idx(
            "https://ossci-datasets.s3.amazonaws.com/mnist/",
            "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "d53e105ee54ea40749a09fcbcd1e9432",
            "9fb629c4189551a2d022fa330f9573f3",
            "ec29112dd5afa0611ce80d1b7f02629c",
        ),
        places=("MNIST/raw", "MNIST"),
    ),
    "fashion_mnist": Known(
        "70,000 pictures of clothes, 28x28 in 10 classes",
        *(10, (1, 28, 28), *MNIST_PIXELS),
        remotes=_idx(
            "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
            "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "25c81989df183df01b3e8a0aad5dffbe",
            "bef4ecab320f06d8554ea6380940ec79",
            "bb300cfdad3c16e7a12a480ee83cd310",
        ),
        places=("FashionMNIST/raw", "FashionMNIST"),
    ),
    "cifar10": Known(
        "60,000 colour pictures, 32x32 in 10 classes",
        *(10, (3, 32, 32), (0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)),
        remotes=(Remote(_CIFAR + "cifar-10-python.tar.gz", "c58f30108f718f92721af3b95e74349a"),),
        places=("cifar-10-batches-py",),
    ),
    "cifar100": Known(
        "60,000 colour pictures, 32x32 in 100 classes",
        *(100, (3, 32, 32), (0.507, 0.487, 0.441), (0.267, 0.256, 0.276)),
        remotes=(Remote(_CIFAR + "cifar-100-python.tar.gz", "eb9058c3a382ffc7106e4002c42a8d85"),),
        places=("cifar-100-python",),
        labels={"fine_label": 100, "fine_labels": 100, "coarse_label": 20, "coarse_labels": 20},
    ),
    "svhn": Known(
        "99,289 digits from house numbers, 32x32 in colour",
        *(10, (3, 32, 32), (0.4376821, 0.4437697, 0.47280442)),
        std=(0.19803012, 0.20101562, 0.19703614),
        remotes=(
            Remote(_SVHN + "train_32x32.mat", "e26dedcc434d2e4c54c9b2d4a06d8373"),
            Remote(_SVHN + "test_32x32.mat", "eb5a983be6a315427106f1b164d9cef3"),
        ),
    ),
    "usps": Known(
        "9,298 handwritten digits of 16x16",
        *(10, (1, 16, 16), *MNIST_PIXELS),
        remotes=(
            Remote(_USPS + "usps.bz2", "ec16c51db3855ca6c91edd34d0e9b197"),
            Remote(_USPS + "usps.t.bz2", "8ea070ee2aca1ac39742fdd1ef5ed118"),
        ),
    ),
    "stl10": Known(
        "13,000 colour pictures, 96x96 in 10 classes",
        *(10, (3, 96, 96), *_HALF),
        remotes=(
            Remote(
                "http://ai.stanford.edu/~acoates/stl10/stl10_binary.tar.gz",
                "91f7769df0f17e558f3565bffb0c7dfb",
            ),
        ),
        places=("stl10_binary",),
    ),
    "tiny_imagenet": Known(
        "110,000 colour pictures, 64x64 in 200 classes",
        *(200, (3, 64, 64), *_HALF),
        remotes=(
            Remote(
                "http://cs231n.stanford.edu/tiny-imagenet-200.zip",
                "90528d7ca1a48142e341f4ef8d21d0de",
            ),
        ),
        places=("tiny-imagenet-200",),
    ),
    "celeba": Known(
        "faces with 40 attributes, a client for each person; its licence needs a manual download",
        *(2, (3, 0, 0), *_HALF),
        places=("celeba",),
        by_hand=(
            "CelebA's licence asks you to download it yourself, from "
            "https://mmlab.ie.cuhk.edu.hk/projects/CelebA.html. Set data.path to a folder with "
            "img_align_celeba/, list_attr_celeba.txt, list_eval_partition.txt and "
            "identity_CelebA.txt."
        ),
    ),
    "femnist": Known(
        "handwritten digits and letters, 28x28 in 62 classes, from 3,400 writers",
        # Dark ink on white, and not cropped as EMNIST is. These are the figures of LEAF's build.
        *(62, (1, 28, 28), (0.9637,), (0.1592,)),
        remotes=(
            Remote(
                _TFF + "fed_emnist.tar.bz2",
                "fe1ed5a502cea3a952eb105920bff8cffb32836b5173cb18a57a32c3606f3ea0",
            ),
        ),
        labels={"character": 62},
    ),
    "shakespeare": Known(
        "the next character of a play after 80 others, with a client for each role",
        remotes=(
            Remote(
                _TFF + "shakespeare.tar.bz2",
                "0285be9906cb5f268092eee4edeeacfc2af4574f2941f7cc2f08a321d7f5c707",
            ),
        ),
    ),
    "sent140": Known(
        "the sentiment of tweets, with a client for each user",
        classes=2,
        remotes=(
            Remote(
                "http://cs.stanford.edu/people/alecmgo/trainingandtestdata.zip",
                "004a3772c8a7ff9bbfeb875880f47f0679d93fc63e5cf9cff72d54a8a6162e57",
            ),
        ),
        defaults={"test_fraction": 0.1, "min_examples": 50},
    ),
    "synthetic": Known("the FedProx paper's 60 features and 10 classes, for any number of devices"),
}

NAMES = {name: known.description for name, known in SETS.items()}
