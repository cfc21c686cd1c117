import csv
import gzip
import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fedrt.base.errors import InputError
from fedrt.data.files import open_text
from fedrt.data.formats.delimited import read_cells

HEADER = ["Site", "Dose", "Cost", "Colour", "Label"]
ROWS = [
    [["Zürich", "Bern"][i % 2], i % 5 / 4, 900 + i * 7 % 11 * 50, ["red", "café"][i % 3 > 0], y]
    for i, y in enumerate(["ill", "well", "well", "ill"] * 5)
]


def as_text(rows=ROWS, header=HEADER, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return text.getvalue()


def respelt(dose, cost):
    return [[site, dose(d), cost(c), *rest] for site, d, c, *rest in ROWS]


CLEAN = as_text()
GERMAN = respelt(lambda d: str(d).replace(".", ","), lambda c: f"{c:,} €".replace(",", "."))


@pytest.fixture
def read(load, tmp_path):
    def read(content, name="table.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return load(tmp_path / name, **options)

    return read


def test_columns_are_standardised_from_training_rows_only(load, tmp_path):
    (tmp_path / "train.csv").write_text("a,k,c,y\n1,0.1,red,1\n5,0.1,blue,2\n")
    (tmp_path / "test.csv").write_text("y,c,k,a\n2,green,1.1,103\n")
    dataset = load(tmp_path)
    assert dataset.train.inputs.tolist() == [[-1, 0, 0, 1], [1, 0, 1, 0]]
    assert dataset.test.inputs.tolist() == [[50, 1, 0, 0]]
    assert dataset.transform == {
        "tidied": True,
        "columns": [
            {"name": "a", "fill": 3, "mean": 3, "std": 2},
            {"name": "k", "fill": 0.1, "mean": 0.1, "std": 1},
            {"name": "c", "categories": ["blue", "red"]},
        ],
        "missing": "median",
        "classes": [1, 2],
    }
    values = load(tmp_path / "train.csv", test_path=tmp_path / "test.csv", regression=True)
    assert (values.train.labels.tolist(), values.test.labels.tolist()) == ([[-1], [1]], [[1]])
    assert values.transform["target"] == {"mean": 1.5, "std": 0.5}


def test_a_split_that_is_made_comes_before_the_statistics(read):
    dataset = read(CLEAN, client="site")
    assert dataset.client_names == ("Bern", "Zürich")
    assert np.bincount(dataset.test.owners).tolist() == [2, 2]
    assert np.allclose(dataset.train.inputs[:, :2].mean(axis=0), 0, atol=1e-6)
    assert np.allclose(dataset.train.inputs[:, :2].std(axis=0), 1)


SAVED = {
    "excel utf-8": as_text(lineterminator="\r\n").encode("utf-8-sig"),
    "excel unicode text": as_text(delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-le"),
    "java": CLEAN.encode("utf-16-be"),
    "excel in german": ("sep=;\n" + as_text(GERMAN, delimiter=";")).encode("cp1252"),
    "quoted decimal commas": as_text(GERMAN),
    "old mac": as_text(lineterminator="\r"),
    "formatted": as_text(respelt(lambda d: f"{d:.0%}", lambda c: f"${c:,.2f}")),
    "title and empty rows": "Trial 7,,,,\n\n" + CLEAN.replace("well\n", "well\n,,,,\n\n"),
    "shouted header": as_text(header=[f" {name.upper()} " for name in HEADER]),
    "padded": as_text(quoting=csv.QUOTE_ALL).replace(",", ", "),
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "joined": as_text(ROWS[:7]) + as_text(ROWS[7:]),
    "pandas index": as_text([[i, *row] for i, row in enumerate(ROWS)], ["", *HEADER]),
    "decomposed accents": CLEAN.replace("é", "e\u0301", 3),
    "gzipped": gzip.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("saved", SAVED.values(), ids=SAVED)
def test_a_table_reads_the_same_however_it_was_saved(read, saved):
    clean = read(CLEAN, "clean.csv", client="Site")
    assert read(saved, client="Site").fingerprint == clean.fingerprint


@given(
    st.lists(st.floats(-1e9, 1e9), min_size=3, max_size=9),
    st.sampled_from(",;\t|"),
    st.sampled_from([(",", "."), (".", ","), ("", ","), ("\xa0", ","), ("'", ".")]),
)
def test_numbers_keep_their_values_in_every_style(load, tmp_path_factory, values, separator, marks):
    spelt = [f"{value:,.2f}".translate({44: marks[0], 46: marks[1]}) for value in values]
    path = tmp_path_factory.mktemp("table") / "table"
    rows = [[cell, index % 2] for index, cell in enumerate(spelt)]
    path.write_text(as_text(rows, ["a", "y"], delimiter=separator))
    (column,) = load(path, test_path=path, features="a").transform["columns"]
    assert column["mean"] == np.mean([round(value, 2) for value in values])


@pytest.mark.parametrize(("cell", "point", "comma"), [("1,500", 1500, 1.5), ("1.500", 1.5, 1500)])
def test_an_ambiguous_number_needs_an_option(read, cell, point, comma):
    text = "a;y\n" + f"{cell};0\n{cell};1\n" * 2
    with pytest.raises(InputError, match=f"line 2, has '{cell}'.*data.decimal"):
        read(text)
    assert read(text, decimal="point").transform["columns"][0]["mean"] == point
    assert read(text, decimal="comma").transform["columns"][0]["mean"] == comma


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("Bern,,900,red,ill", "has no usable value in column 'Dose'"),
        ("Bern,NaN,900,red,ill", "has no usable value in column 'Dose'"),
        ("Bern,0.5,9_00,red,ill", "has no usable value in column 'Cost'"),
        ("Bern,0.5,900,N/A,ill", "has no usable value in column 'Colour'"),
        ("Bern,0.5,900,red,", "has no usable value in column 'Label'"),
        (",0.5,900,red,ill", "has no usable value in column 'Site'"),
        ("Bern,0.5,9", "has 3 cells"),
        ("Bern,0,5,900,red,ill", "has 6 cells"),
        ('Bern,0.5,900,red,"il', "cannot be split"),
        ('Bern,0.5,900,"red,ill\nBern,1,900,"red",ill', "cannot be split"),
        ("Bern,0.5,900,red,ILL", "has 'ILL' in column 'Label'"),
        ("Bern,0.5,900,red.,ill", "has 'red.' in column 'Colour'"),
        ("bern,0.5,900,red,ill", "has 'bern' in column 'Site'"),
        ("Total,10,22000,all,all", "sums up"),
    ],
)
def test_a_bad_row_is_refused_with_its_place(read, line, message):
    with pytest.raises(InputError, match=rf"table\.csv, line 24, {message}"):
        read(f"Title\n\n{CLEAN}{line}", client="Site", missing="refuse")


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (CLEAN, {"label": "Lable"}, "Did you mean 'Label'"),
        (CLEAN.replace("Label", "Outcome"), {}, "Set data.label .*Colour, Outcome"),
        (CLEAN.replace("Cost", "Dose"), {}, "two columns 'Dose'"),
        (CLEAN.replace("Cost", ""), {}, "no name for column 3"),
        (CLEAN, {"features": ["Label"]}, "cannot be in data.features"),
        (as_text([]), {}, "no rows"),
        ("id,label\n1,a\n", {}, "no column left"),
        ("", {}, "is empty"),
        ("Just a note.\n", {}, "no table"),
        ("<!DOCTYPE html>", {}, "web page"),
        (gzip.compress(CLEAN.encode())[:-20], {}, "cut short"),
    ],
    ids=range(11),
)
def test_a_bad_table_is_refused(read, content, options, message):
    with pytest.raises(InputError, match=message):
        read(content, **options)


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("ID", lambda i: i // 2),
        ("PatientId", lambda i: i * 7919 % 1000),
        ("n", lambda i: 1000 + 10 * i),
        ("n", lambda i: i * 7 % 20),
        ("who", lambda i: f"P-{i}"),
        ("seen", lambda i: f"{i % 2 + 1}-Mar-2024"),
    ],
)
def test_an_identifier_is_left_out_and_the_run_says_so(read, name, cell):
    text = as_text([[cell(i), *row] for i, row in enumerate(ROWS)], [name, *HEADER])
    dataset = read(text)
    assert dataset.fingerprint == read(CLEAN, "clean.csv").fingerprint
    assert any(f"'{name}' is left out" in note for note in dataset.notes)
    assert read(text, features=[name]).transform["columns"][0]["name"] == name


def test_what_may_be_an_identifier_is_used_with_a_warning(read):
    text = as_text([[i * 7919 % 1000, *row] for i, row in enumerate(ROWS)], ["n", *HEADER])
    assert any("'n' is used" in note for note in read(text).notes)


def test_a_cell_called_y_is_not_taken_for_the_header(read):
    rows = "".join(f"{i},{i % 3}.5,{'yn'[i % 2]}\n" for i in range(6))
    assert read(",a,y\n" + rows).transform["classes"] == ["n", "y"]
    with pytest.raises(InputError, match="predict: a, smoker"):
        read(",a,smoker\n" + rows)


def test_a_wide_table(read):
    names = ["age; years", *(f"gene_{i}" for i in range(14_999))]
    rows = [[i % 3] * len(names) + [i % 2] for i in range(4)]
    assert read(as_text(rows, [*names, "label"])).shape == (15_000,)


def test_prices_do_not_become_classes_unasked(read):
    text = as_text([[i % 7, 1000 * (i // 2)] for i in range(2, 302)], ["rooms", "target"])
    with pytest.raises(InputError, match=r"150 values.*task=values"):
        read(text)
    assert read(text, target="classes").classes == 150


def test_options_choose_the_columns(read):
    columns = read(CLEAN, ignore=["site", "Cost"], categorical="dose").transform["columns"]
    assert [column["name"] for column in columns] == ["Dose", "Colour"]
    assert sorted(columns[0]["categories"]) == ["0.0", "0.25", "0.5", "0.75", "1.0"]


def test_one_column_of_sentences_becomes_tokens(read):
    dataset = read("text,label\n" + "a fine film,good\na dull film,bad\n" * 3)
    assert dataset.transform["words"] == ["a", "film", "dull", "fine"]


def test_each_table_in_a_folder_is_a_client(load, tmp_path):
    (tmp_path / "north.csv").write_text(as_text(ROWS[:5]))
    (tmp_path / "south.csv").write_text(as_text(ROWS[5:]))
    dataset = load(tmp_path)
    assert dataset.client_names == ("north", "south")
    assert np.bincount(dataset.train.owners).tolist() == [4, 12]
    (tmp_path / "west.csv").write_text(CLEAN.replace("Cost", "Price"))
    with pytest.raises(InputError, match=r"'Cost'.*west\.csv has a column 'Price'"):
        load(tmp_path)


def test_parquet_reads_as_csv_does(load, read, tmp_path):
    columns = dict(zip(HEADER, map(list, zip(*ROWS, strict=True)), strict=True))
    pq.write_table(pa.table(columns), tmp_path / "a")
    assert load(tmp_path / "a", client="Site").fingerprint == read(CLEAN, client="Site").fingerprint
    columns["Cost"][3] = None
    pq.write_table(pa.table(columns), tmp_path / "b")
    with pytest.raises(InputError, match="b, row 4, has no usable value in column 'Cost'"):
        load(tmp_path / "b", missing="refuse")


def test_hugging_face_images(load, tmp_path):
    def png(shade):
        Image.new("L", (28, 28), shade).save(file := io.BytesIO(), "png")
        return {"bytes": file.getvalue(), "path": None}

    (tmp_path / "data").mkdir()
    (tmp_path / "README.md").write_text("# A set")
    for name, shades in (("train-00000", [1, 2]), ("train-00001", [3]), ("test-00000", [4])):
        columns = {"image": list(map(png, shades)), "writer_id": ["f1"] * len(shades)}
        table = pa.table(columns | {"hsf_id": shades, "character": shades})
        pq.write_table(table, tmp_path / "data" / f"{name}-of-00002.parquet")
    dataset = load(tmp_path, "femnist")
    assert dataset.train.inputs[:, 0, 5, 5].tolist() == dataset.train.labels.tolist() == [1, 2, 3]
    assert (dataset.client_names, len(dataset.test)) == (("f1",), 1)


def test_parquet_vectors(load, tmp_path):
    path = tmp_path / "a"
    pq.write_table(pa.table({"x": [[1.0, 2.0], [3.0, 4.0]], "y": [0, 1]}), path)
    assert load(path, test_path=path).train.inputs.tolist() == [[1, 2], [3, 4]]
    pq.write_table(pa.table({"x": [[1.0, 2.0], [3.0], [4.0, 5.0, 6.0]], "y": [0, 1, 1]}), path)
    with pytest.raises(InputError, match="row 2, has 1 values"):
        load(path)


def test_the_cells_of_any_table_come_with_their_lines(tmp_path):
    path = tmp_path / "devices.csv"
    path.write_bytes(b"Devices\r\n\r\n;Speed;note;\r\n1; 2,5 ;a;\r\n;;;\r\n2;3;b;\r\n")
    separator, lines, columns = read_cells(path, "speed")
    assert (separator, lines.tolist()) == (";", [4, 6])
    found = {name: cells.tolist() for name, cells in columns.items()}
    assert found == {"Speed": ["2,5", "3"], "note": ["a", "b"]}


HEADLESS = CLEAN.partition("\n")[2]


@pytest.mark.parametrize(
    "saved",
    [
        HEADLESS,
        "Trial 7\n\n" + HEADLESS,
        HEADLESS.replace(",", "\t"),
        CLEAN.replace("Cost", "COST"),
    ],
    ids=["bare", "title", "tabs", "with a header"],
)
def test_columns_are_named_for_a_file_without_a_header(read, saved):
    assert read(saved, columns=HEADER).fingerprint == read(CLEAN, "clean.csv").fingerprint


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (HEADLESS, {}),
        (HEADLESS, {"label": "Label"}),
        ("1,1,0\n2,3,1\n", {}),
        ('3,"Up","a; b"\n4,"Down","a; b; c; d; e; f"\n3,"Out","c"\n', {}),
        ("0.5,1,y\n0.7,2,n\n0.9,1,y\n", {}),
        ("red,big,yes\nblue,big,no\nred,small,no\n", {}),
    ],
    ids=range(6),
)
def test_a_file_without_a_header_is_called_that(read, content, options):
    with pytest.raises(InputError, match=r"no header: line 1 .*data\.columns"):
        read(content, **options)


def test_decimal_commas_do_not_pass_for_the_separator(read):
    dataset = read("1,5;2,5;M\n0,5;3,5;B\n" * 3, columns=["a", "b", "label"])
    assert (dataset.transform["classes"], dataset.transform["columns"][0]["mean"]) == (
        ["B", "M"],
        1,
    )


def test_names_may_be_numbers(read):
    rows = "".join(f"{i % 3}.5,{i % 4},{i % 3}\n" for i in range(10))
    assert read("2019,2020,label\n" + rows).shape == read("0,1,2\n" + rows, label=2).shape == (2,)


@pytest.mark.parametrize(
    ("content", "columns", "message"),
    [
        (HEADLESS, HEADER[:4], "4 names, but .* has 5 cells"),
        (HEADLESS, [*HEADER, "more"], "6 names, but .* has 5 cells"),
        (HEADLESS, [*HEADER[:4], "site"], "a name twice"),
        ("Bern,0.5,9\n" + HEADLESS, HEADER, "line 1, has 3 cells"),
        ("0.5\n" + HEADLESS, HEADER, "line 1, has 1 cells"),
        (",,900,,\n" + HEADLESS, HEADER, "line 1, has no usable value in column 'Label'"),
        (CLEAN.replace("Cost", "Price"), HEADER, "line 1, is a header with other names"),
    ],
    ids=range(7),
)
def test_names_that_do_not_fit_are_refused(read, content, columns, message):
    with pytest.raises(InputError, match=message):
        read(content, columns=columns)


WESTERN = st.text("aZ09 ,;%#?\nßÉéü€£µ°½’–Œ", min_size=1)


@given(
    WESTERN, st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"]), st.booleans()
)
def test_text_survives_every_encoding(tmp_path_factory, text, encoding, is_late):
    # A pair such as É€ in Windows-1252 is valid UTF-8 too, which no reader can tell.
    text = "a,b\n" * 3000 * is_late + text + "é."
    path = tmp_path_factory.mktemp("text") / "text"
    path.write_bytes(text.encode(encoding))
    with open_text(path) as file:
        assert file.read() == text
