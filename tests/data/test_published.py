"""Small files in each set's published layout, read by us and by torchvision."""

import bz2
import gzip
import io
import pickle
import shutil
import struct
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from scipy.io import savemat
from torchvision import datasets

from fedrt.base.errors import InputError
from fedrt.data.catalog import SETS

RNG = np.random.default_rng(0)


def pixels(*shape):
    return RNG.integers(0, 256, shape, np.uint8)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray):
        Image.fromarray(content).save(path)
    else:
        path.write_bytes(content.encode() if isinstance(content, str) else content)


def assert_same(examples, reference):
    assert len(examples) == len(reference)
    for index in range(len(reference)):
        image, label = reference[index]
        assert (np.atleast_3d(image).transpose(2, 0, 1) == examples.inputs[index]).all()
        assert label == examples.labels[index]


@pytest.fixture(autouse=True)
def trust_small_files(monkeypatch):
    for kind in (datasets.CIFAR10, datasets.SVHN, datasets.STL10, datasets.CelebA):
        monkeypatch.setattr(kind, "_check_integrity", lambda self: True)
    monkeypatch.setattr(datasets.CIFAR10, "_load_meta", lambda self: None)


def write_idx(root, folder):
    for split, count in (("train", 6), ("t10k", 3)):
        images = struct.pack(">4i", 2051, count, 28, 28) + pixels(count, 28, 28).tobytes()
        labels = struct.pack(">2i", 2049, count) + (pixels(count) % 10).tobytes()
        for name, content in (("images-idx3", images), ("labels-idx1", labels)):
            write(root / folder / "raw" / f"{split}-{name}-ubyte", content)
            write(root / folder / "raw" / f"{split}-{name}-ubyte.gz", gzip.compress(content))


def write_cifar(folder, names, key):
    for name in names:
        batch = {
            "data": pixels(3, 3072),
            key: (pixels(3) % 10).tolist(),
            "coarse_labels": [0, 1, 0],
        }
        write(folder / name, pickle.dumps(batch, protocol=2))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """One torchvision root with all the sets side by side."""
    root = tmp_path_factory.mktemp("root")
    write_idx(root, "MNIST")
    write_idx(root, "FashionMNIST")
    batches = [*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"]
    write_cifar(root / "cifar-10-batches-py", batches, "labels")
    write(root / "cifar-10-batches-py" / "batches.meta", pickle.dumps({"label_names": []}))
    write_cifar(root / "cifar-100-python", ["train", "test"], "fine_labels")
    for split, usps in (("train", "usps.bz2"), ("test", "usps.t.bz2")):
        savemat(
            root / f"{split}_32x32.mat", {"X": pixels(32, 32, 3, 4), "y": [[10], [1], [9], [2]]}
        )
        rows = [enumerate(RNG.uniform(-1, 1, 256), 1) for _ in range(3)]
        rows = [" ".join(f"{i}:{value:.6f}" for i, value in row) for row in rows]
        text = "".join(f"{label} {row} \n" for label, row in zip((1, 10, 4), rows, strict=True))
        write(root / usps, bz2.compress(text.encode()))
        write(root / "stl10_binary" / f"{split}_X.bin", pixels(2, 3, 96, 96).tobytes())
        write(root / "stl10_binary" / f"{split}_y.bin", bytes([10, 1]))
    return root


@pytest.mark.filterwarnings("ignore:dtype")
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("mnist", datasets.MNIST),
        ("fashion_mnist", datasets.FashionMNIST),
        ("cifar10", datasets.CIFAR10),
        ("cifar100", datasets.CIFAR100),
        ("usps", datasets.USPS),
        ("svhn", datasets.SVHN),
        ("stl10", datasets.STL10),
    ],
)
def test_a_torchvision_root_reads_as_in_torchvision(load, root, name, kind):
    dataset = load(root, name)
    for split in ("train", "test"):
        which = {"split": split} if name in ("svhn", "stl10") else {"train": split == "train"}
        assert_same(getattr(dataset, split), kind(root, **which))
    assert dataset.classes == (100 if name == "cifar100" else 10)


def test_cifar100s_groups_are_twenty_classes(load, root):
    dataset = load(root, "cifar100", label="coarse_labels")
    assert (dataset.classes, dataset.train.labels.tolist()) == (20, [0, 1, 0])
    assert "Keys not used: fine_labels." in dataset.notes


@pytest.mark.parametrize(
    ("label", "classes"), [(None, 100), ("fine_label", 100), ("coarse_label", 20), ("indoors", 2)]
)
def test_only_a_sets_own_label_has_its_number_of_classes(load, tmp_path, label, classes):
    Image.fromarray(pixels(32, 32, 3)).save(png := io.BytesIO(), "png")
    columns = {"fine_label": [3, 70], "coarse_label": [8, 2], "indoors": [0, 1]}
    table = pa.table({"img": [{"bytes": png.getvalue(), "path": None}] * 2, **columns})
    for split in ("train", "test"):
        pq.write_table(table, tmp_path / f"{split}-00000-of-00001.parquet")
    assert load(tmp_path, "cifar100", label=label).classes == classes


def test_stl10s_unlabelled_part_is_named(load, root, tmp_path):
    copy = shutil.copytree(root / "stl10_binary", tmp_path / "stl10_binary")
    write(copy / "unlabeled_X.bin", pixels(1, 3, 96, 96).tobytes())
    assert "Not used: unlabeled_X.bin." in load(tmp_path, "stl10").notes


def test_checksums_and_addresses_are_torchvisions():
    expected = {
        "mnist": {
            (m + n, md5) for n, md5 in datasets.MNIST.resources for m in datasets.MNIST.mirrors
        },
        "fashion_mnist": {
            (datasets.FashionMNIST.mirrors[0] + n, md5)
            for n, md5 in datasets.FashionMNIST.resources
        },
        "cifar10": {(datasets.CIFAR10.url, datasets.CIFAR10.tgz_md5)},
        "cifar100": {(datasets.CIFAR100.url, datasets.CIFAR100.tgz_md5)},
        "stl10": {(datasets.STL10.url, datasets.STL10.tgz_md5)},
        "svhn": {tuple(datasets.SVHN.split_list[split][::2]) for split in ("train", "test")},
        "usps": {tuple(entry[::2]) for entry in datasets.USPS.split_list.values()},
    }
    for name, files in expected.items():
        ours = {(remote.url, remote.checksum) for remote in SETS[name].remotes}
        assert ours <= files
        assert len(ours) == len({md5 for _, md5 in files})


def test_the_published_archive_reads_as_its_folder(load, root, tmp_path):
    shutil.make_archive(tmp_path / "cifar-10-python", "gztar", root, "cifar-10-batches-py")
    assert load(tmp_path, "cifar10").fingerprint == load(root, "cifar10").fingerprint


def test_a_root_with_several_sets_needs_a_name(load, root):
    with pytest.raises(InputError, match="Cannot tell which data"):
        load(root)
    with pytest.raises(InputError, match="holds mnist, but not femnist"):
        load(root, "femnist")


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("mnist", "MNIST/raw/t10k-images-idx3-ubyte"),
        ("cifar10", "cifar-10-batches-py/data_batch_3"),
        ("svhn", "test_32x32.mat"),
        ("usps", "usps.bz2"),
        ("stl10", "stl10_binary/train_X.bin"),
    ],
)
def test_a_truncated_file_is_named(load, root, tmp_path, name, file):
    copy = shutil.copytree(root, tmp_path / "root")
    (copy / file).write_bytes((copy / file).read_bytes()[:-500])
    with pytest.raises(InputError, match=f"{file}.*cut short"):
        load(copy, name)


@pytest.mark.parametrize("content", [b"", None])
def test_an_empty_or_missing_cifar_batch_is_named(load, root, tmp_path, content):
    copy = shutil.copytree(root / "cifar-10-batches-py", tmp_path / "cifar")
    (copy / "data_batch_2").unlink() if content is None else write(copy / "data_batch_2", content)
    with pytest.raises(InputError, match="data_batch_2 is"):
        load(copy)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_pickles_cannot_run_code(load, tmp_path):
    write(tmp_path / "batch", pickle.dumps({"data": Touch(tmp_path / "ran")}))
    np.savez(tmp_path / "0.npz", data={"x": Touch(tmp_path / "ran")})
    for name in ("batch", "0.npz"):
        with pytest.raises(InputError, match="Only arrays are admitted"):
            load(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_tiny_imagenet(load, tmp_path):
    folder = tmp_path / "tiny-imagenet-200"
    write(folder / "wnids.txt", "n09\nn01\n")
    for wnid in ("n09", "n01"):
        write(folder / "train" / wnid / "images" / f"{wnid}_0.JPEG", pixels(64, 64))
        write(folder / "train" / wnid / "images" / f"{wnid}_1.JPEG", pixels(64, 64, 3))
        write(folder / "train" / wnid / f"{wnid}_boxes.txt", "")
    for file in ("val/images/val_0.JPEG", "val/images/val_1.JPEG", "test/images/test_0.JPEG"):
        write(folder / file, pixels(64, 64))
    write(
        folder / "val/val_annotations.txt",
        "val_0.JPEG\tn09\t0\t0\t9\t9\nval_1.JPEG\tn01\t0\t0\t9\t9",
    )
    write(folder / "val/images/val_2.JPEG", pixels(64, 64))
    dataset = load(tmp_path, "tiny_imagenet")
    notes = " ".join(dataset.notes)
    assert "Not used: test/, " in notes
    assert "train/n01/n01_boxes.txt" in notes
    assert ("val_2.JPEG" in notes, "val_1.JPEG" in notes) == (True, False)
    assert_same(dataset.train, datasets.ImageFolder(folder / "train"))
    assert (dataset.test.labels.tolist(), dataset.classes) == ([1, 0], 200)


def test_celeba(load, tmp_path):
    folder, files = tmp_path / "celeba", [f"{i:06}.jpg" for i in range(1, 6)]
    for file in (*files, "stray.jpg"):
        write(folder / "img_align_celeba" / file, pixels(218, 178, 3))

    def listing(name, head, values):
        write(
            folder / name, head + "".join(f"{f} {v}\n" for f, v in zip(files, values, strict=True))
        )

    listing(
        "list_attr_celeba.txt", "5\nMale Smiling \n", ["-1  1", " 1 -1", " 1  1", "-1  1", " 1 -1"]
    )
    listing("list_eval_partition.txt", "", "00122")
    listing("identity_CelebA.txt", "", [70, 8, 3, 9, 9])
    listing("list_bbox_celeba.txt", "5\nimage_id x\n", "11111")
    listing("list_landmarks_align_celeba.txt", "5\nx\n", "11111")
    for options, side, column in (({}, 32, 0), ({"label": "smiling", "size": 84}, 84, 1)):
        dataset = load(tmp_path, "celeba", **options)
        for split in ("train", "test"):
            faces = datasets.CelebA(tmp_path, split)
            expected = [(face.resize((side, side), Image.BILINEAR), y[column]) for face, y in faces]
            assert_same(getattr(dataset, split), expected)
    assert [dataset.client_names[owner] for owner in dataset.train.owners] == ["70", "8"]
    assert "Its validation part is not used: 000003.jpg." in dataset.notes
    assert dataset.notes[2].endswith("_celeba.txt, img_align_celeba/stray.jpg.")
    with pytest.raises(InputError, match="Did you mean 'Smiling'"):
        load(tmp_path, "celeba", label="Smilng")
    with pytest.raises(InputError, match="download it yourself"):
        load(name="celeba")
    shutil.rmtree(folder / "img_align_celeba")
    with pytest.raises(InputError, match=r"Unpack img_align_celeba\.zip"):
        load(tmp_path, "celeba")


def test_image_folders(load, tmp_path):
    for split in ("train", "val"):
        for kind in ("car", "train", "van"):
            write(tmp_path / split / kind / "a.png", pixels(6, 5))
            write(tmp_path / split / kind / "b.PNG", pixels(6, 5, 3))
    write(tmp_path / "train" / "car" / "Thumbs.db", "")
    dataset = load(tmp_path)
    assert_same(dataset.train, datasets.ImageFolder(tmp_path / "train"))
    assert_same(dataset.test, datasets.ImageFolder(tmp_path / "val"))
    assert "val is the test set." in dataset.notes
    assert load(tmp_path / "train").transform["classes"] == ["car", "train", "van"]

    write(tmp_path / "train" / "van" / "c.png", pixels(9, 9))
    with pytest.raises(InputError, match=r"c\.png is 9x9.*5x6.*data\.size"):
        load(tmp_path)
    assert load(tmp_path, size=8).shape == (3, 8, 8)
    write(tmp_path / "train" / "van" / "c.png", b"\x89PNG")
    with pytest.raises(InputError, match=r"Cannot read .*c\.png"):
        load(tmp_path)


def test_deep_grey_images_are_scaled_rather_than_clipped(load, tmp_path):
    for kind in "01":
        for name in "ab":
            write(tmp_path / kind / f"{name}.png", np.array([[0, 256], [32768, 65535]], np.uint16))
    assert load(tmp_path).train.inputs[0].tolist() == [[[0, 1], [128, 255]]]
