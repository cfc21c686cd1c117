"""Missing values, and rows and splits without labels."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedrt.base.errors import InputError
from fedrt.data import Source
from fedrt.partitions.natural import Natural
from fedrt.partitions.scaling import scale_by_client

TRAIN = "a,c,y\n1,red,0\n2,blue,1\n9,?,0\n{},red,1\n"
GAPPED = TRAIN.format("?")
TEST = "a,c,y\n1000,red,0\nNA,,1\n"


@pytest.fixture
def read(load, tmp_path):
    def read(train=GAPPED, test=TEST, **options):
        (tmp_path / "train.csv").write_text(train)
        (tmp_path / "test.csv").write_text(test)
        return load(tmp_path, **options)

    return read


def unscaled(dataset, split):
    plan = dataset.transform["columns"][0]
    return (getattr(dataset, split).inputs[:, 0] * plan["std"] + plan["mean"]).round(2).tolist()


@pytest.mark.parametrize("gap", ["", " ", "?", "NA", "n/a", "NaN", "NULL", ".", "#DIV/0!"])
@pytest.mark.parametrize(("options", "fill"), [({}, 2), ({"missing": "mean"}, 4)])
def test_gaps_are_filled_from_the_training_rows_alone(read, gap, options, fill):
    dataset = read(TRAIN.format(gap), **options)
    assert (unscaled(dataset, "train"), unscaled(dataset, "test")) == (
        [1, 2, 9, fill],
        [1000, fill],
    )
    assert dataset.train.inputs[:, 1:].tolist() == [[0, 1], [1, 0], [0, 0], [0, 1]]
    assert dataset.transform["columns"][0]["fill"] == fill
    assert dataset.transform["missing"] == options.get("missing", "median")
    assert any("a (2), c (2)" in note for note in dataset.notes)


def test_rows_with_gaps_can_be_dropped_or_refused(read):
    dataset = read(missing="drop")
    assert (unscaled(dataset, "train"), unscaled(dataset, "test")) == ([1, 2], [1000])
    assert any(note.startswith("3 of the 6 examples are left out") for note in dataset.notes)
    assert len(read(missing="drop", ignore="c").train) == 3
    with pytest.raises(InputError, match=r"train\.csv, line 5, .* column 'a'"):
        read(missing="refuse")
    with pytest.raises(InputError, match=r"Every test example .* missing a value"):
        read(test="a,c,y\n?,red,0\n", missing="drop")


@pytest.mark.parametrize("missing", ["median", "drop"])
@pytest.mark.parametrize("line", ["3,red,", "3,red,?", "3,red", "3,red,1,1", "three,red,1"])
def test_what_is_no_gap_in_a_feature_is_refused(read, line, missing):
    with pytest.raises(InputError, match=r"train\.csv, line 6"):
        read(TRAIN.format(4) + line, missing=missing)


def test_a_declared_category_keeps_every_spelling(read):
    text = "c,y\nNA,0\nZA,1\n"
    assert read(text, text, categorical="c").train.inputs.tolist() == [[1, 0], [0, 1]]


def test_a_site_may_lack_all_of_a_column(load, tmp_path):
    (tmp_path / "a.csv").write_text("n,c,e,y\n" + "?,?,,0\n?,?,,1\n" * 5)
    (tmp_path / "b.csv").write_text("n,c,e,y\n" + "7,red,,0\n7,blue,,1\n" * 5)
    dataset = load(tmp_path)
    assert dataset.transform["columns"] == [
        {"name": "n", "fill": 7, "mean": 7, "std": 1},
        {"name": "c", "categories": ["blue", "red"]},
    ]
    assert "Column 'e' is left out: no training row has a value." in dataset.notes
    notes = load(tmp_path, missing="drop", ignore="e").notes
    assert "That leaves out all examples of these clients: a." in notes


def test_a_dash_is_a_gap_among_numbers_and_a_result_beside_a_plus(load, tmp_path):
    (tmp_path / "a.csv").write_text("n,c,y\n" + "-,-,+\n-,-,-\n" * 5)
    (tmp_path / "b.csv").write_text("n,c,y\n" + "7,+,+\n7,-,-\n" * 5)
    dataset = load(tmp_path)
    assert (dataset.transform["columns"][0]["fill"], dataset.classes) == (7, 2)
    assert len(load(tmp_path, missing="drop", ignore="n").train) == 16


def test_an_empty_sentence_is_a_gap(read):
    text = "text,y\n" + "it is a fine film,0\nit is a dull film,1\n,1\n"
    assert len(read(text, text, missing="drop").train) == 2
    with pytest.raises(InputError, match="line 4"):
        read(text, text, missing="refuse")


def test_a_missing_category_is_not_hashed(load, tmp_path):
    (path := tmp_path / "a.csv").write_text("c,y\n?,0\nred,1\n")
    inputs = load(path, test_path=path, text="hashed").train.inputs
    assert np.linalg.norm(inputs, axis=1) == pytest.approx([0, 1])


def test_parquet_has_nulls_and_marks(load, read, tmp_path):
    (tmp_path / "set").mkdir()
    columns = {"a": ["1", "2", "9", "?"], "c": ["red", "blue", None, "red"], "y": [0, 1, 0, 1]}
    pq.write_table(pa.table(columns), tmp_path / "set" / "train.parquet")
    columns = {"a": [1000, None], "c": ["red", None], "y": [0, 1]}
    pq.write_table(pa.table(columns), tmp_path / "set" / "test.parquet")
    assert load(tmp_path / "set").fingerprint == read().fingerprint


CELLS = st.lists(st.none() | st.integers(-9, 9), min_size=2, max_size=6)


@given(st.lists(CELLS, min_size=2, max_size=3), st.sampled_from(["median", "mean"]))
def test_scaling_within_clients_fills_from_each_client(tmp_path_factory, sites, missing):
    path = tmp_path_factory.mktemp("sites") / "all.csv"
    rows = [
        (c, "" if a is None else a, i % 2) for c, own in enumerate(sites) for i, a in enumerate(own)
    ]
    path.write_text("client,a,y\n" + "".join("{},{},{}\n".format(*row) for row in rows))
    options = {"missing": missing, "scale": "client", "features": "a"}
    dataset = Source(name="file", path=path, test_path=path, **options).load(0, False)
    scaled = scale_by_client(dataset, Natural().split(dataset, None, 0), False)
    expected = []
    for own in sites:
        fill = getattr(np, missing)([a for a in own if a is not None] or [0])
        filled = np.array([fill if a is None else a for a in own])
        expected += list((filled - filled.mean()) / (filled.std() or 1))
    assert scaled.train.inputs[:, 0] == pytest.approx(expected, abs=1e-5)
    assert scaled.test.inputs[:, 0] == pytest.approx(expected, abs=1e-5)
    assert (dataset.transform["columns"], dataset.fitted) == (
        [{"name": "a", "scale": "client"}],
        ("classes",),
    )


@pytest.fixture
def arrays(load, tmp_path):
    def arrays(train, test, regression=False, options=(), **more):
        splits = {"train": train, "test": test} | more
        found = {f"y_{split}": np.array(y) for split, y in splits.items()}
        found |= {f"x_{split}": np.array(y, float) for split, y in splits.items()}
        np.savez(tmp_path / "a.npz", **found)
        return load(tmp_path / "a.npz", regression=regression, **dict(options))

    return arrays


@pytest.mark.parametrize(
    ("train", "test", "classes"),
    [
        ([0, 1, 2, -1, -1], [0, -1], [0, 1, 2]),
        ([0, 1, -100, -100], [1, -100], [0, 1]),
        ([0, 1] * 5 + [-1], [1, -1], [0, 1]),
        ([0, 1, -1] * 5, [0, 1] * 10, [0, 1]),
        ([0, 1], [0, -1], [0, 1]),
        ([-1, 1, -100], [-1], [-1, 1]),
        ([-2, -1, 0, 1], [-1, 0], [-2, -1, 0, 1]),
        ([0, 1, 9999], [9999], [0, 1, 9999]),
    ],
)
def test_no_label_is_no_class(arrays, train, test, classes):
    dataset = arrays(train, test)
    assert dataset.transform["classes"] == classes
    for examples, labels in ((dataset.train, train), (dataset.test, test)):
        kept = [label for label in labels if label in classes]
        assert examples.inputs[:, 0].tolist() == [classes[i] for i in examples.labels] == kept


def test_minus_one_beside_zero_and_one_is_asked_about(arrays):
    labels = [-1, 0, 1] * 5
    with pytest.raises(InputError, match=r"data\.classes=\[-1,0,1\].*data\.classes=\[0,1\]"):
        arrays(labels, labels)
    for classes in ([-1, 0, 1], [0, 1]):
        dataset = arrays(labels, labels, options={"classes": classes})
        assert (dataset.transform["classes"], len(dataset.train)) == (classes, 5 * len(classes))
    assert len(arrays(np.float32(labels), np.float32(labels), regression=True).train) == 15


def test_so_is_a_site_that_writes_minus_one_for_zero(load, tmp_path):
    (tmp_path / "a.csv").write_text("a,y\n" + "0.5,0\n1.5,1\n" * 50)
    (tmp_path / "b.csv").write_text("a,y\n" + "0.5,-1\n1.5,1\n" * 5)
    with pytest.raises(InputError, match="one site's way to write 0"):
        load(tmp_path)


def test_minus_one_among_words_is_no_label(read):
    text = "a,y\n0.5,no\n1.5,yes\n2.5,-1\n"
    assert read(text, text).train.labels.tolist() == [0, 1]


def test_a_file_of_arrays_without_labels_gives_way(load, tmp_path):
    np.savez(tmp_path / "train.npz", x=[0.0, 1.0], y=[0, 1])
    np.savez(tmp_path / "val.npz", x=[7.0], y=[1])
    np.savez(tmp_path / "test.npz", x=[5.0])
    assert load(tmp_path).test.inputs.tolist() == [[7]]


def test_hugging_face_says_that_minus_one_is_no_label(load, tmp_path):
    described = {"info": {"features": {"label": {"names": ["no", "yes"], "_type": "ClassLabel"}}}}
    table = pa.table({"a": [0.5] * 15, "label": [-1, 0, 1] * 5})
    path = tmp_path / "a.parquet"
    pq.write_table(table.replace_schema_metadata({"huggingface": json.dumps(described)}), path)
    assert load(path, test_path=path).train.labels.tolist() == [0, 1] * 5


@pytest.mark.parametrize("regression", [False, True])
def test_arrays_without_test_labels_are_tested_on_validation(arrays, regression):
    dataset = arrays([0.0, 1.0], [-1.0] * 3, regression, val=[1.0, 0.0])
    assert dataset.test.labels.ravel().tolist() == [1, 0]


@pytest.mark.parametrize("test", ["a,y\n5,-1\n", "a,y\n5,-100\n", "a,y\n5,\n", "id,a\nx,5\n"])
@pytest.mark.parametrize("labels", ["01", "ny"])
def test_a_test_split_without_labels_gives_way(load, read, tmp_path, test, labels):
    train = "a,y\n" + "1,{}\n2,{}\n".format(*labels) * 5
    assert (len((dataset := read(train, test)).train), len(dataset.test)) == (8, 2)
    assert "No labels were found in test.csv, so it is not the test set." in dataset.notes
    with pytest.raises(InputError):
        load(tmp_path / "train.csv", test_path=tmp_path / "test.csv")
    (tmp_path / "dev.csv").write_text(f"a,y\n7,{labels[1]}\n")
    dataset = read(train, test)
    assert (len(dataset.train), unscaled(dataset, "test")) == (10, [7])
    assert "dev.csv is the test set." in dataset.notes
