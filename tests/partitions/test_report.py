import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from fedrt import partitions
from fedrt.base.errors import InputError
from fedrt.data.raw import Windows
from fedrt.partitions import Listed, report


@pytest.fixture
def saved(data, split, tmp_path):
    dataset, path = data([50, 50]), tmp_path / "split.safetensors"
    report.save(split("iid", dataset, 4), dataset, path)
    return dataset, path


@pytest.mark.parametrize("rule", ["own", "by_class", "whole", "matched"])
def test_a_saved_split_loads_as_it_was(data, split, lists, tmp_path, rule):
    dataset = data([20] * 3, [2] * 3, owners=np.arange(60) // 9, test_owners=[0, 1, 1, 2, 7, 7])
    first = split("natural", dataset, local_test=rule, validation=0.5, unlabelled=3)
    report.save(first, dataset, tmp_path / "new" / "split")
    again = split("saved", dataset, seed=5, path=tmp_path / "new" / "split")
    for part in ("train", "validation", "test"):
        assert lists(again, part) == lists(first, part)
    assert again.unlabelled.tolist() == first.unlabelled.tolist()
    assert (again.name(7), again.empty, again.notes) == ("user7", {7}, first.notes)


def test_overlapping_test_sets_are_not_stored(saved):
    assert "test.rows" not in load_file(saved[1])


def test_options_hold_out_what_the_file_does_not(saved, split, lists):
    dataset, path = saved
    assert list(map(len, lists(split("saved", dataset, path=path, validation=0.2)))) == [20] * 4
    pooled = split("saved", dataset, path=path, unlabelled=10, validation=0.2)
    held = [row for part in ("train", "validation") for rows in lists(pooled, part) for row in rows]
    assert sorted([*held, *pooled.unlabelled]) == list(range(100))
    report.save(pooled, dataset, path)
    assert lists(split("saved", dataset, path=path, unlabelled=10, validation=0.2)) == lists(pooled)


def test_the_path_is_recorded_as_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = partitions.choose("saved")(name="saved", path="split")
    assert options.model_dump(mode="json")["path"] == str(tmp_path / "split")


def test_other_data_is_refused(saved, data, split):
    dataset, path = saved
    other_inputs = replace(dataset, train=replace(dataset.train, inputs=-dataset.train.inputs))
    for other in (data([49, 51]), other_inputs):
        with pytest.raises(InputError, match="content or order differs"):
            split("saved", other, path=path)
    with pytest.raises(InputError, match="101 training and 20 test examples, not 100 and 20"):
        split("saved", data([50, 51]), path=path)
    with pytest.raises(InputError, match="Set clients=4"):
        split("saved", dataset, 5, path=path)


def changed(dataset, part="train", **fields):
    return replace(dataset, **{part: replace(getattr(dataset, part), **fields)})


@pytest.mark.parametrize("part", ["train", "test"])
@pytest.mark.parametrize("field", ["inputs", "labels", "owners"])
def test_one_changed_value_among_thousands_is_refused(data, split, tmp_path, part, field):
    dataset = data([1500] * 2, [1500] * 2, owners=[0, 1] * 1500, test_owners=[0, 1] * 1500)
    report.save(split("natural", dataset), dataset, tmp_path / "split")
    values = getattr(getattr(dataset, part), field).copy()
    values[2999] -= 1
    with pytest.raises(InputError, match="content or order differs"):
        split("saved", changed(dataset, part, **{field: values}), path=tmp_path / "split")


def test_a_changed_letter_in_windows_of_text_is_refused(data, split, tmp_path):
    def windows(text):
        return changed(data([3000]), inputs=Windows(text, np.arange(3000), 2))

    text = np.zeros(3001, np.uint8)
    report.save(split("iid", windows(text)), windows(text), tmp_path / "split")
    assert split("saved", windows(text.copy()), path=tmp_path / "split").clients == 10
    text[5] = 1
    with pytest.raises(InputError, match="content or order differs"):
        split("saved", windows(text), path=tmp_path / "split")


def test_what_leaves_the_rows_as_they_are_keeps_a_split(saved, split):
    dataset, path = saved
    dataset = changed(dataset, inputs=dataset.train.inputs.astype(np.float64)[:, None])
    dataset = replace(dataset, classes=5, scale=(2.0,), embedding=np.ones((3, 2)), fingerprint="x")
    assert split("saved", dataset, path=path).clients == 4


def test_a_split_of_format_1_opens(data, split, lists, tmp_path):
    """Release 0.1.0 saved it, with row 4 in both of its client's sets."""
    path = Path(__file__).with_name("formats") / "v1.safetensors"
    dataset = data([3, 4], [1, 1], owners=[0, 0, 0, 0, 1, 2, 2], test_owners=[0, 2])
    old, stored = split("saved", dataset, path=path), load_file(path)
    assert [row for rows in lists(old) for row in rows] == stored["train.rows"].tolist()
    held = [sorted(a + b) for a, b in zip(lists(old), lists(old, "validation"), strict=True)]
    assert (held, lists(old, "test")) == ([[0, 1, 2, 3], [4], [5, 6]], [[0], [], [1]])
    assert "only a sample" in old.notes[0]
    with pytest.raises(InputError, match="content or order differs"):
        split("saved", changed(dataset, inputs=-dataset.train.inputs), path=path)
    report.save(old, dataset, tmp_path / "new")
    assert split("saved", dataset, path=tmp_path / "new").notes == old.notes[1:]


def test_other_files_are_refused(saved, split):
    dataset, path = saved
    whole = path.read_bytes()
    save_file({"weight": np.ones(2)}, path)
    for content in (path.read_bytes(), b"", b"client,row\n0,1\n", whole[:100], whole[:-8]):
        path.write_bytes(content)
        with pytest.raises(InputError, match=f"{path} is not a saved partition"):
            split("saved", dataset, path=path)
    with pytest.raises(InputError, match="There is no file"):
        split("saved", dataset, path=path.parent)


@pytest.mark.parametrize(
    ("header", "arrays", "message"),
    [
        ({"format_version": 3}, {}, "format version 3"),
        ({"names": ["one"]}, {}, "client names"),
        ({"test": "own"}, {}, "test.rows"),
        ({}, {"train.rows": np.arange(1, 101)}, "train.rows"),
        ({}, {"train.rows": np.arange(100.0)}, "train.rows"),
        ({}, {"train.sizes": np.array([25, 25, 25, 24])}, "train.sizes"),
        ({}, {"validation.sizes": np.array([0])}, "validation.sizes"),
        ({}, {"unlabelled": np.array([-1])}, "unlabelled"),
    ],
)
def test_damage_is_named(saved, split, header, arrays, message):
    dataset, path = saved
    with safe_open(path, "numpy") as file:
        header = json.loads(file.metadata()["fedrt_partition"]) | header
    path = path.with_name("damaged")
    save_file(load_file(saved[1]) | arrays, path, {"fedrt_partition": json.dumps(header)})
    with pytest.raises(InputError, match=message):
        split("saved", dataset, path=path)


def test_description(data):
    partition = Listed([[0, 1], [2, 3, 4, 5, 6, 7], []], names=["a\nb", "c", "d"], notes=["Noted."])
    text = report.describe(partition, data([4, 4]))
    assert "3 clients hold 8 of the 8 training examples" in text
    assert "least 0, mean 2.7, most 6" in text
    assert "Label skew: 0.333" in text  # The mean of 1/2 and 1/6.
    assert "Noted." in text
    assert text.splitlines()[-3].split() == ["a", "b", "2", "0", "0", "1"]


def test_many_clients_are_sampled_without_bias(data, split, monkeypatch):
    monkeypatch.setattr(report, "MAX_MEASURED", 100)
    dataset = data([500, 500])
    text = report.describe(split("label_skew", dataset, 1000, classes=1), dataset)
    assert "1,000 clients, of which 100 were measured" in text
    assert float(text.split("Label skew: ")[1].split()[0]) == pytest.approx(0.5, abs=0.03)
    assert text.endswith("and 980 more")


def test_the_picture_shows_the_counts_and_plain_names(data, tmp_path):
    dataset, partition = data([4, 4]), Listed([[0, 1], [2, 4, 5, 6]], names=[r"$\oops{$", "b"])
    grid = report._figure(partition, dataset).axes[1]
    assert grid.images[0].get_array().tolist() == [[2, 1], [None, 3]]
    report.draw(partition, dataset, tmp_path / "split.PNG")
    assert (tmp_path / "split.PNG").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(InputError, match=r"\.png"):
        report.draw(partition, dataset, tmp_path / "split.txt")
    for write in (report.draw, report.save):
        with pytest.raises(InputError, match="Cannot write"):
            write(partition, dataset, tmp_path / "split.PNG" / "inside.png")


def test_drawn_clients_alone_test_the_global_model_even_when_saved(data, split, tmp_path):
    dataset = data([8], [8], owners=[0, 1, 2, 3] * 2, test_owners=[0, 1, 2, 3] * 2)
    assert split("natural", dataset).test_sample is None
    partition = split("natural", dataset, 1)
    drawn = int(partition.name(0).removeprefix("user"))
    report.save(partition, dataset, tmp_path / "split")
    loaded = split("saved", dataset, path=tmp_path / "split")
    assert partition.test_sample.tolist() == loaded.test_sample.tolist() == [drawn, drawn + 4]
