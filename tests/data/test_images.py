"""Image files, against what a viewer shows."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from fedrt.base.errors import InputError

INK = np.array([[255, 0, 0], [128, 0, 255]], np.uint8)


@pytest.fixture
def save(tmp_path):
    def save(image, name="train/a/1.png", **options):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
        image.save(tmp_path / name, **options)

    return save


@pytest.fixture
def seen(load, save, tmp_path):
    def seen(image, suffix=".png", **options):
        for kind in "ab":
            save(image, f"{kind}/1{suffix}", **options)
        return load(tmp_path, test_path=tmp_path).train.inputs[0]

    return seen


def test_dark_ink_lies_on_white(seen):
    assert (seen(np.dstack([0 * INK] * 3 + [INK])) == 255 - INK).all()
    assert seen(np.dstack([0 * INK, INK])).tolist() == [(255 - INK).tolist()]


def test_white_ink_lies_on_black(seen):
    assert (seen(np.dstack([0 * INK + 255] * 3 + [INK])) == INK).all()
    # Its soft edges may be grey as well as half clear.
    assert seen(np.dstack([INK] * 4))[0].tolist() == [[255, 0, 0], [64, 0, 255]]


def test_tags_that_cannot_be_read_cost_no_picture(seen):
    assert seen(INK, exif=b"Exif\0\0nonsense")[0].tolist() == INK.tolist()


def test_a_deep_scan_may_have_white_as_zero(seen):
    scan = np.array([[0, 4095]], np.uint16)
    assert seen(scan, ".tif", tiffinfo={262: 0}).tolist() == [[[255, 0]]]


def test_a_deep_colour_scan_is_not_left_dark(load, tmp_path):
    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    header = chunk(b"IHDR", struct.pack(">2I5B", 1, 1, 16, 2, 0, 0, 0))
    pixel = chunk(b"IDAT", zlib.compress(struct.pack(">x3H", 0, 1024, 3840)))
    for kind in "ab":
        (tmp_path / kind).mkdir()
        (tmp_path / kind / "1.png").write_bytes(
            b"\x89PNG\r\n\x1a\n" + header + pixel + chunk(b"IEND", b"")
        )
    assert load(tmp_path, test_path=tmp_path).train.inputs[0].ravel().tolist() == [0, 64, 240]


@pytest.mark.parametrize("suffix", [".png", ".gif"])
def test_a_palette_gives_its_colours_and_its_clear_entry(seen, suffix):
    image = Image.fromarray(np.array([[0, 1, 2]], np.uint8)).convert("P")
    image.putpalette([0, 0, 0, 200, 10, 20, 0, 0, 1])
    colours = seen(image, suffix, transparency=0)[:, 0].T.tolist()
    assert colours == [[255, 255, 255], [200, 10, 20], [0, 0, 1]]


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize(("tag", "turns"), [(1, 0), (3, 2), (6, -1), (8, 1)])
def test_the_cameras_orientation_is_followed(seen, tag, turns, suffix):
    exif = Image.Exif()
    exif[0x0112] = tag
    assert seen(INK, suffix, exif=exif)[0].tolist() == np.rot90(INK, turns).tolist()


@pytest.mark.parametrize("suffix", [".png", ".tif", ".pgm"])
def test_scans_share_the_scale_of_the_bits_that_training_uses(load, save, tmp_path, suffix):
    scans = {"train/a": [0, 1024], "train/b": [16, 4095], "test/a": [512, 9000], "test/b": [0, 32]}
    for folder, values in scans.items():
        save(np.array([values], np.uint16), f"{folder}/1{suffix}")
    dataset = load(tmp_path)
    assert dataset.train.inputs.reshape(2, 2).tolist() == [[0, 64], [1, 255]]
    assert dataset.test.inputs.reshape(2, 2).tolist() == [[32, 255], [0, 2]]
    assert (dataset.transform["bits"], "bits" in dataset.fitted) == (12, True)
    given = load(tmp_path, bits=16)
    assert (given.train.inputs.max(), "bits" in given.fitted) == (15, False)


def test_pixels_without_a_range_are_refused(seen):
    with pytest.raises(InputError, match="no fixed range"):
        seen(INK.astype(np.float32), ".tif")


def test_every_suffix_is_read_and_other_files_are_listed(load, save, tmp_path):
    suffixes = [".jfif", ".JPE", ".tga", ".pnm", ".pcx", ".jp2", ".dib", ".apng"]
    for suffix in suffixes:
        save(np.full((8, 8), 90, np.uint8), f"license/1{suffix}")
    frames = [Image.new("L", (8, 8), shade) for shade in (90, 0)]
    save(frames[0], "plate/1.tif", save_all=True, append_images=frames[1:])
    for name in ("plate/2.heic", "labels.csv", "empty/notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("a,b")
    dataset = load(tmp_path, test_path=tmp_path)
    assert np.bincount(dataset.train.labels).tolist() == [len(suffixes), 1]
    assert (dataset.train.inputs == 90).all()
    assert "Not used: empty/, labels.csv, plate/2.heic." in dataset.notes
    assert any("first frame" in note and "1.tif" in note for note in dataset.notes)


def test_loose_test_images_give_way_to_validation(load, save, tmp_path):
    for name in ("train/a/1.png", "train/b/1.png", "val/a/1.png", "val/b/1.png", "test/1.bmp"):
        save(INK, name)
    assert {"val is the test set.", "Not used: test/."} <= set(load(tmp_path).notes)


def test_a_class_that_is_spelt_otherwise_in_the_test_folder_is_caught(load, save, tmp_path):
    for name in ("train/cat", "train/dog", "test/Cat", "test/dog"):
        save(INK, f"{name}/1.png")
    with pytest.raises(InputError, match="'cat', but its test part has 'Cat'"):
        load(tmp_path)
    save(INK, "train/Cat/1.png")
    with pytest.raises(InputError, match="the folder 'Cat'"):
        load(tmp_path / "train")


def test_folders_of_classes_are_splits_and_folders_of_images_are_classes(load, save, tmp_path):
    for home in ("Training Scans", "Scans to Test On", "Sample"):
        for kind in ("train", "test tube", "car"):
            save(INK, f"{home}/{kind}/1.png")
    dataset = load(tmp_path)
    assert dataset.transform["classes"] == ["car", "test tube", "train"]
    assert (len(dataset.train), len(dataset.test)) == (3, 3)


def test_several_test_folders_are_pooled(load, save, tmp_path):
    for name in (
        "Training/a",
        "Training/b",
        "PublicTest/a",
        "PublicTest/b",
        "PrivateTest/a",
        "PrivateTest/b",
    ):
        save(INK, f"{name}/1.png")
    dataset = load(tmp_path)
    assert (dataset.transform["classes"], dataset.test.labels.tolist()) == (["a", "b"], [0, 1] * 2)
