"""Folders of clients and splits: every file is used as what it is, or listed."""

import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedrt.base.errors import InputError


def write(folder, name, number=0, labels=("ill", "well"), **columns):
    """Ten rows, whose doses tell which file they came from."""
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    columns = {"dose": [number + 0.5] * 10, "label": list(labels) * 5} | {
        key: [value] * 10 for key, value in columns.items()
    }
    if path.suffix == ".npz":
        np.savez(path, x=columns["dose"], y=columns["label"])
    elif path.suffix == ".parquet":
        pq.write_table(pa.table(columns), path)
    else:
        rows = [columns, *zip(*columns.values(), strict=True)]
        path.write_text("".join(",".join(map(str, row)) + "\n" for row in rows))


def fill(folder, names):
    for number, name in enumerate(names):
        write(folder, name, number)
    return folder


def sources(dataset, split, names):
    """The files that a split's rows came from, with the client of each."""
    examples = getattr(dataset, split)
    (plan,) = dataset.transform.get("columns", [{"mean": 0, "std": 1}])
    numbers = (examples.inputs[:, 0] * plan["std"] + plan["mean"]).astype(int)
    if examples.owners is None:
        return {names[number]: None for number in numbers}
    pairs = zip(numbers, examples.owners, strict=True)
    return {names[number]: dataset.client_names[owner] for number, owner in pairs}


@pytest.mark.parametrize("suffix", [".csv", ".npz", ".parquet"])
@pytest.mark.parametrize(
    "sites",
    [
        ["St. Anne", "St. Paul", "Latest"],
        ["10.0.0.1", "10.0.0.2", "ward 3.1", "ward 3.2"],
        ["Test Valley", "Army Training Wing"],
        ["Test Clinic", "Training Clinic", "York"],
        ["test_valley", "training_wing", "york"],
        ["Val Verde", "Dev", "York"],
        ["Licensed Care", "Citation Bay", "Readme Road", "license_office", "Citation", "~west"],
        ["Test Hill", "Test Dale"],
        ["uk_test_valley", "uk_training_wing", "uk_york"],
        ["1", "2", "10.0.0.1"],
        ["Valley", "Test Valley", "Devon", "TESTER"],
    ],
    ids=lambda sites: sites[0],
)
def test_each_file_is_a_client_under_its_whole_name(load, tmp_path, sites, suffix):
    files = [site + suffix for site in sites]
    dataset = load(fill(tmp_path, files))
    expected = dict(zip(files, sites, strict=True))
    assert sources(dataset, "train", files) == sources(dataset, "test", files) == expected


WORDS = st.sampled_from(["Test", "Training", "Val", "Dev", "St.", "Licence", "2.0", "Train"])


@given(st.lists(st.lists(WORDS, min_size=1, max_size=2), min_size=2, max_size=4))
def test_no_word_in_a_name_makes_a_split(load, tmp_path_factory, words):
    towns = ["York", "Bath", "Hull", "Ely"]
    sites = [" ".join([*own, town]) for own, town in zip(words, towns, strict=False)]
    folder = fill(tmp_path_factory.mktemp("sites"), [f"{site}.csv" for site in sites])
    assert sorted(load(folder).client_names) == sorted(sites)


@pytest.mark.parametrize(
    ("train", "test", "spare"),
    [
        ({"Training Set.csv": None}, {"Test Set.csv": None}, ["validation.csv"]),
        ({"mytrain.csv": None}, {"mytest.csv": None}, ["latest.npz"]),
        ({"train_full.csv": None}, {"test_clean.csv": None}, []),
        ({"train.csv": None}, {"test_public.csv": None}, ["sample_submission.csv"]),
        ({"Iris Train.csv": None}, {"Iris Test.csv": None}, ["Iris.csv"]),
        ({"hand-training-true.data": None}, {"hand-testing.data": None}, []),
        ({"Train Set.csv": None}, {"Second Test Run.csv": None}, []),
        ({"train.csv": None}, {"testA.csv": None}, ["holdout.csv"]),
        ({"train.csv": None}, {"eval.csv": None}, []),
        ({"sat.trn": None}, {"sat.tst": None}, []),
        ({"Training Wards/a.csv": None}, {"Held for Testing/b.csv": None}, ["Sample/"]),
        ({"York.csv": "York", "Bath.csv": "Bath"}, {"global_test.csv": None}, []),
        ({"a.csv": "a", "b.csv": "b"}, {"a test.csv": "a", "b test.csv": "b"}, []),
        ({"adult.data": None}, {"adult.test": None}, []),
        ({"York.csv": "York", "Bath.csv": "Bath"}, {"test.csv": None}, []),
        ({"a_train.csv": "a", "b_train.csv": "b"}, {"test.csv": None}, ["README.md"]),
        ({"a.csv": "a", "b.csv": "b"}, {"a_test.csv": "a", "b_test.csv": "b"}, []),
        ({"train/a.csv": "a", "train/b.csv": "b"}, {"test/b.csv": "b"}, ["train/old/", ".b.csv"]),
        (
            {"Test Valley_train.csv": "Test Valley", "St. Anne_train.csv": "St. Anne"},
            {"Test Valley_test.csv": "Test Valley", "St. Anne_test.csv": "St. Anne"},
            [],
        ),
        (
            {"Train York.csv": "York", "Train Bath.csv": "Bath", "Train Ely.csv": "Ely"},
            {"Test York.csv": "York", "Test Bath.csv": "Bath"},
            [],
        ),
        (
            {"train/Test Valley.csv": "Test Valley", "train/York.csv": "York"},
            {"test/Test Valley.csv": "Test Valley", "test/York.csv": "York"},
            [],
        ),
        (
            {"train-00000-of-00002-9fa.parquet": None, "train-00001-of-00002-c1d.parquet": None},
            {"test-00000-of-00001-e2b.parquet": None},
            ["unsupervised-00000-of-00001-7ab.parquet"],
        ),
    ],
    ids=lambda names: next(iter(names), "none"),
)
def test_names_that_bear_each_other_out_are_splits(load, tmp_path, train, test, spare):
    files = [*train, *test, *(name + "x.csv" * name.endswith("/") for name in spare)]
    dataset = load(fill(tmp_path, files))
    assert (sources(dataset, "train", files), sources(dataset, "test", files)) == (train, test)
    unused = " ".join(note for note in dataset.notes if note.startswith("Not used"))
    assert all(name in unused for name in spare)
    assert not any(f" {name}" in unused for name in (*train, *test))


@pytest.mark.parametrize(
    "sites",
    [
        ["York_train", "York_test", "Leeds"],
        ["site1_train", "site1_test", "site2"],
        ["Leeds train", "Leeds test", "Test Valley"],
        ["Train", "Test Valley", "Leeds"],
    ],
    ids=min,
)
def test_splits_that_would_leave_clients_out_are_asked_about(load, tmp_path, sites):
    fill(tmp_path, [f"{site}.csv" for site in sites])
    with pytest.raises(InputError, match=rf"leave out {sites[2]}\.csv.*data\.names=clients"):
        load(tmp_path)
    assert sorted(load(tmp_path, names="clients").client_names) == sorted(sites)


def test_a_site_that_is_named_as_the_test_set_does_not_train(load, tmp_path):
    files = ["a.csv", "b.csv", "c.csv"]
    dataset = load(fill(tmp_path, files), test_path=tmp_path / "c.csv")
    assert sources(dataset, "train", files) == {"a.csv": "a", "b.csv": "b"}
    assert sources(dataset, "test", files) == {"c.csv": None}
    assert not any(note.startswith("Not used") for note in dataset.notes)


def test_only_a_file_of_the_clients_sort_must_have_the_label(load, tmp_path):
    fill(tmp_path, ["a.csv", "b.csv"])
    (tmp_path / "notes.txt").write_text("Collected in May, by hand\n")
    assert "Not used: notes.txt." in load(tmp_path).notes
    (tmp_path / "c.csv").write_text("dose,outcome\n1,ill\n")
    with pytest.raises(InputError, match=r"c\.csv"):
        load(tmp_path)


def test_clients_are_paired_with_a_test_folder_elsewhere(load, tmp_path):
    files = ["one/a_train.csv", "one/b_train.csv", "two/b_test.csv", "two/a_test.csv"]
    dataset = load(fill(tmp_path, files) / "one", test_path=tmp_path / "two")
    assert sources(dataset, "test", files) == {files[2]: "b", files[3]: "a"}
    assert dataset.client_names == ("a", "b")


def test_sites_may_differ_in_format_and_in_the_case_of_their_header(load, tmp_path):
    files = ["a.csv", "b.parquet", "c.txt"]
    fill(tmp_path, files)
    (tmp_path / "c.txt").write_text((tmp_path / "c.txt").read_text().replace("dose", "DOSE"))
    assert list(sources(load(tmp_path), "train", files).values()) == ["a", "b", "c"]
    write(tmp_path, "a.tsv")
    with pytest.raises(InputError, match=r"a\.csv and .*a\.tsv are both 'a'"):
        load(tmp_path)


def test_what_is_not_used_is_listed_from_a_folder_an_archive_and_the_cache(load, tmp_path):
    folder = fill(tmp_path / "set", ["data/a.csv", "data/b.csv", "data/a.csv.bak"])
    (folder / "notes.txt").write_text("Collected in May")
    (folder / ".DS_Store").touch()
    assert "Not used: notes.txt, data/a.csv.bak." in load(folder).notes
    (folder / "data" / "logo.png").write_bytes(b"\x89PNG")
    expected = "Not used: notes.txt, data/a.csv.bak, data/logo.png."
    assert expected in load(folder).notes
    assert expected in load(shutil.make_archive(tmp_path / "packed", "zip", folder)).notes


def test_a_test_split_that_is_replaced_is_mentioned(load, tmp_path):
    fill(tmp_path, ["set/train.csv", "set/test.csv", "other.csv"])
    notes = load(tmp_path / "set", test_path=tmp_path / "other.csv").notes
    assert "The training data's own test examples are not used." in notes


@pytest.mark.parametrize("files", [("a.csv", "b.csv"), ("train.csv", "test.csv")], ids=min)
@pytest.mark.parametrize(
    ("first", "second", "options"),
    [
        ({}, {"labels": ("Ill", "well")}, {}),
        ({}, {"labels": ("ill.", "well.")}, {}),
        ({"habit": "non-smoker"}, {"habit": "Non smoker"}, {}),
        ({"client": "St. Anne"}, {"client": "St Anne"}, {}),
        ({"client": "Site 1"}, {"client": "site1"}, {}),
        ({"client": "07"}, {"client": "7"}, {}),
        ({"code": "3"}, {"code": "03"}, {"categorical": "code"}),
    ],
    ids=range(7),
)
def test_two_spellings_are_caught_across_files(load, tmp_path, files, first, second, options):
    write(tmp_path, files[0], **first)
    write(tmp_path, files[1], **second)
    with pytest.raises(InputError, match="Spell them alike"):
        load(tmp_path, **options)


def test_two_spellings_are_caught_in_arrays_and_in_the_names_of_files(load, tmp_path):
    x = np.zeros(2)
    np.savez(tmp_path / "x.npz", x_train=x, y_train=["a", "b"], x_test=x, y_test=["A", "b"])
    with pytest.raises(InputError, match="the label 'a', but its test part has 'A'"):
        load(tmp_path / "x.npz")
    assert load(tmp_path / "x.npz", classes=["a", "A", "b"]).test.labels.tolist() == [1, 2]
    fill(tmp_path / "set", ["train/York.csv", "train/b.csv", "test/york.csv", "test/b.csv"])
    with pytest.raises(InputError, match="the client 'York', but its test part has 'york'"):
        load(tmp_path / "set")


def test_spellings_that_differ_on_purpose_stay_apart(load, tmp_path):
    write(tmp_path, "a.npz", labels="aA")
    write(tmp_path, "b.npz", labels="aa")
    assert load(tmp_path).transform["classes"] == ["A", "a"]
    for name, group in zip("abc", ["A", "A-", "A+"], strict=True):
        write(tmp_path / "blood", f"{name}.csv", group=group)
    assert load(tmp_path / "blood").transform["columns"][1]["categories"] == ["A", "A+", "A-"]
