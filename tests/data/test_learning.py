"""Each built-in set is learned with default settings, on a stand-in in its published layout."""

import bz2
import gzip
import pickle
import struct
import zipfile

import h5py
import numpy as np
import pytest
from PIL import Image, ImageDraw
from scipy.io import savemat

from fedrt.data.catalog import SETS

DATE = "Mon Apr 06 22:19:45 PDT 2009"


def handwriting(rng, labels, side=28, box=20, pen=2.5):
    """Light strokes on black, in a box at the centre. Each class has its own, which wobble."""
    strokes = np.random.default_rng(0).uniform(-box / 2, box / 2, (62, 5, 2)) + side / 2
    images = []
    for label in labels:
        page = Image.new("L", (4 * side, 4 * side))
        points = 4 * rng.normal(strokes[label], box / 40)
        ImageDraw.Draw(page).line(points.ravel().tolist(), 255, round(4 * pen))
        images.append(np.asarray(page.reduce(4)))
    return np.stack(images)


def photos(rng, labels, height, width):
    """[images, height, width, 3] around a middle grey. Each class has its own patches of colour."""
    patches = np.random.default_rng(0).normal(120, 45, (200, 4, 4, 3))[labels]
    coarse = rng.normal(patches, 35).clip(0, 255).astype(np.uint8)
    return np.stack([Image.fromarray(image).resize((width, height)) for image in coarse])


def splits(classes, train, test=200):
    return ("train", np.arange(train) % classes), ("test", np.arange(test) % classes)


def mnist(folder, rng, **hand):
    for split, labels in splits(10, 600):
        images, stem = handwriting(rng, labels, **hand), split.replace("test", "t10k")
        files = {
            "images-idx3": struct.pack(">4i", 2051, *images.shape) + images.tobytes(),
            "labels-idx1": struct.pack(">2i", 2049, len(labels)) + bytes(labels.tolist()),
        }
        for name, content in files.items():
            (folder / f"{stem}-{name}-ubyte.gz").write_bytes(gzip.compress(content))


def fashion_mnist(folder, rng):
    mnist(folder, rng, box=26, pen=6)


def usps(folder, rng):
    for split, labels in splits(10, 600):
        images = handwriting(rng, labels, side=16, box=15).reshape(-1, 256) / 127.5 - 1
        rows = (" ".join(f"{i}:{v:.6f}" for i, v in enumerate(row, 1)) for row in images.tolist())
        text = "".join(f"{label + 1} {row} \n" for label, row in zip(labels, rows, strict=True))
        name = "usps.bz2" if split == "train" else "usps.t.bz2"
        (folder / name).write_bytes(bz2.compress(text.encode()))


def femnist(folder, rng):
    """A fine pen on a white page: 1 is the background, and about 4% of the page is ink."""
    for split, labels in splits(62, 62 * 30):
        pages = 1 - handwriting(rng, labels, box=14, pen=1.25).astype(np.float32) / 255
        with h5py.File(folder / f"fed_emnist_{split}.h5", "w") as file:
            for writer, own in enumerate(np.array_split(rng.permutation(len(labels)), 10)):
                file[f"examples/f{writer:04}_14/pixels"] = pages[own]
                file[f"examples/f{writer:04}_14/label"] = labels[own].astype(np.int32)


def write_batch(path, rng, labels, key):
    data = photos(rng, labels, 32, 32).transpose(0, 3, 1, 2).reshape(-1, 3072)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(pickle.dumps({"data": data, key: labels.tolist()}, protocol=2))


def cifar10(folder, rng):
    for name in (*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"):
        write_batch(folder / "cifar-10-batches-py" / name, rng, np.arange(120) % 10, "labels")


def cifar100(folder, rng):
    for split, labels in splits(100, 1500):
        write_batch(folder / "cifar-100-python" / split, rng, labels, "fine_labels")


def svhn(folder, rng):
    for split, labels in splits(10, 600):
        images, digits = photos(rng, labels, 32, 32), np.where(labels, labels, 10)
        content = {"X": images.transpose(1, 2, 3, 0), "y": digits[:, None].astype(np.uint8)}
        savemat(folder / f"{split}_32x32.mat", content)


def stl10(folder, rng):
    (folder := folder / "stl10_binary").mkdir()
    for split, labels in splits(10, 300, 100):
        images = photos(rng, labels, 96, 96).transpose(0, 3, 2, 1)
        (folder / f"{split}_X.bin").write_bytes(images.tobytes())
        (folder / f"{split}_y.bin").write_bytes(bytes((labels + 1).tolist()))


def write_jpegs(paths, images):
    for path, image in zip(paths, images, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)


def tiny_imagenet(folder, rng):
    folder /= "tiny-imagenet-200"
    wnids = [f"n{number:08}" for number in rng.permutation(200)]
    (_, train), (_, test) = splits(200, 1600)
    paths = [folder / f"train/{wnids[k]}/images/{wnids[k]}_{i}.JPEG" for i, k in enumerate(train)]
    write_jpegs(paths, photos(rng, train, 64, 64))
    write_jpegs([folder / f"val/images/val_{k}.JPEG" for k in test], photos(rng, test, 64, 64))
    boxes = "".join(f"val_{k}.JPEG\t{wnids[k]}\t0\t0\t63\t63\n" for k in test)
    (folder / "val/val_annotations.txt").write_text(boxes)
    (folder / "wnids.txt").write_text("\n".join(wnids))


def celeba(folder, rng):
    """Twenty people, each of one sex and in one part."""
    people = np.arange(300) % 20
    files = [f"{number:06}.jpg" for number in range(1, 301)]
    write_jpegs([folder / "img_align_celeba" / f for f in files], photos(rng, people % 2, 218, 178))
    for name, head, values in (
        ("list_attr_celeba", "300\nBald Male \n", np.where(people % 2, "-1  1", "-1 -1")),
        ("list_eval_partition", "", np.digitize(people, [12, 14])),
        ("identity_CelebA", "", people + 1),
    ):
        lines = (f"{file} {value}\n" for file, value in zip(files, values, strict=True))
        (folder / f"{name}.txt").write_text(head + "".join(lines))


def shakespeare(folder, rng):
    """Long cries, as the LSTM would need thousands of steps to learn any spelling."""
    for split, cries in (("train", "OhO"), ("test", "hOh")):
        with h5py.File(folder / f"shakespeare_{split}.h5", "w") as file:
            file["examples/KING_LEAR_FOOL/snippets"] = [cry.encode() * 140 for cry in cries]


def sent140(folder, rng):
    def tweets(polarities):
        for number, polarity in enumerate(polarities):
            mood = {0: ["sad", "Awful"], 2: ["news"], 4: ["happy", "Great"]}[polarity]
            text = " ".join(rng.choice([*mood, "so", "today"], rng.integers(5, 26)))
            cells = polarity, number, DATE, "NO_QUERY", f"user{number % 2}", text
            yield ",".join(f'"{cell}"' for cell in cells) + "\n"

    with zipfile.ZipFile(folder / "trainingandtestdata.zip", "w") as archive:
        training = "".join(tweets([0] * 1000 + [4] * 1000))
        archive.writestr("training.1600000.processed.noemoticon.csv", training)
        archive.writestr("testdata.manual.2009.06.14.csv", "".join(tweets([0, 2, 4] * 4)))


# Each set's stand-in, where it has files, and a number of rounds that leaves a wide margin.
CASES = {
    "digits": (None, 2),
    "mnist": (mnist, 2),
    "fashion_mnist": (fashion_mnist, 2),
    "cifar10": (cifar10, 2),
    "cifar100": (cifar100, 3),
    "svhn": (svhn, 2),
    "usps": (usps, 2),
    "stl10": (stl10, 2),
    "tiny_imagenet": (tiny_imagenet, 4),
    "celeba": (celeba, 2),
    "femnist": (femnist, 3),
    "shakespeare": (shakespeare, 1),
    "sent140": (sent140, 5),
    "synthetic": (None, 3),
}


@pytest.fixture
def progress(train, tmp_path):
    """How far a run gets from the best constant answer, which is 0, to no mistakes, which is 1."""

    def progress(name, **data):
        write, rounds = CASES[name]
        if write:
            data["path"] = tmp_path / "data"
            data["path"].mkdir()
            write(data["path"], np.random.default_rng(1))
        summary = train(data={"name": name, **data}, rounds=rounds).summary
        chance = summary["chance_accuracy"]
        return (summary["final_accuracy"] - chance) / (100 - chance)

    return progress


@pytest.mark.parametrize("name", SETS)
def test_a_set_is_learned_with_default_settings(progress, name):
    # Otherwise each synthetic device labels by a rule of its own, which no one model can learn.
    assert progress(name, **{"iid": True} if name == "synthetic" else {}) > 0.5


def test_the_stand_in_for_femnist_is_not_learned_with_mnists_mean(progress):
    assert progress("femnist", mean=0.1307, std=0.3081) < 0.1
