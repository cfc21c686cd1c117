import datetime
import sys

import numpy as np
import openpyxl
import pytest

from fedrt.base.errors import InputError

HEADER = ["client", "seen", "dose", "count", "smokes", "label"]
ROWS = [
    [
        1 + i // 10,
        datetime.date(2024, 3, i + 1),
        1.125 + i % 3,
        i % 4 or None,
        i % 3 > 0,
        "ab"[i % 2],
    ]
    for i in range(20)
]
NOTES = [["Collected by the trial's office"], ["Version", 3]]
CODES = [["variable", "label"], ["dose", "Dose in mg"], ["count", "Visits"]]
PLAIN = [row[2:] for row in (HEADER, *ROWS)]


def book(**sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return book


def save_csv(path, rows):
    lines = (",".join("" if cell is None else str(cell) for cell in row) for row in rows)
    path.write_text("\n".join(lines).replace("True", "TRUE").replace("False", "FALSE"))
    return path


@pytest.mark.parametrize("options", [{}, {"decimal": "comma"}])
def test_a_workbook_reads_as_its_csv(load, tmp_path, options):
    rows = [[None, *row] for row in (["Trial 7"], [], HEADER, *ROWS)]
    saved = book(Notes=NOTES, Visits=rows, Old=[HEADER, *ROWS])
    saved["Old"].sheet_state = "hidden"
    for cells in ("B1:G1", "B4:B13", "B14:B23"):
        saved["Visits"].merge_cells(cells)
    saved.save(tmp_path / "a.xlsx")
    dataset = load(tmp_path / "a.xlsx", **options)
    expected = load(save_csv(tmp_path / "b.csv", [HEADER, *ROWS]))
    assert (dataset.fingerprint, dataset.transform) == (expected.fingerprint, expected.transform)
    assert dataset.client_names == ("1", "2")
    assert "Sheets of a.xlsx not used: Notes, Old." in dataset.notes


def test_sheets_are_clients_or_splits(load, tmp_path):
    book(York=PLAIN, Bath=PLAIN[:11]).save(path := tmp_path / "a.xlsx")
    dataset = load(path)
    assert dataset.client_names == ("Bath", "York")
    assert np.bincount(dataset.train.owners).tolist() == [8, 16]
    assert len(load(path, sheets="bath").train) == 8
    with pytest.raises(InputError, match="Did you mean 'York'"):
        load(path, sheets="Yorks")
    book(Train=PLAIN, Test=PLAIN[:4]).save(path)
    assert (len((dataset := load(path)).train), len(dataset.test)) == (20, 3)


def test_workbooks_are_clients_beside_other_tables(load, tmp_path):
    save_csv(tmp_path / "St. Anne.csv", PLAIN)
    for name, rows in (("St. Anne", PLAIN), ("St. Paul", PLAIN[:11]), ("codes", CODES)):
        book(Data=rows).save(tmp_path / f"{name}.xlsx")
    dataset = load(tmp_path)
    assert dataset.client_names == ("St. Anne", "St. Paul")
    assert np.bincount(dataset.train.owners).tolist() == [16, 8]
    assert "Not used: codes.xlsx, St. Anne.xlsx." in dataset.notes


def test_a_copy_of_the_rows_is_no_second_client(load, tmp_path):
    rows = [["a", "label"], *([i / 8, i % 2] for i in range(40))]
    book(Raw=rows, Codes=CODES).save(tmp_path / "data.xlsx")
    assert len(load(tmp_path).train) == 32
    save_csv(tmp_path / "clean.csv", rows[:-5])
    assert "Not used: data.xlsx." in load(tmp_path).notes
    book(Raw=rows, Clean=rows[:-5]).save(tmp_path / "data.xlsx")
    with pytest.raises(InputError, match=r"'Clean', largely repeats.*data\.sheets"):
        load(tmp_path / "data.xlsx")


def test_a_bad_workbook_is_refused_with_its_place(load, tmp_path, monkeypatch):
    book(Data=[*PLAIN, ["high", 1, True, "a"]]).save(path := tmp_path / "a.xlsx")
    with pytest.raises(InputError, match=r"a\.xlsx, sheet 'Data', line 22, .* 'dose'"):
        load(path)
    book(Data=PLAIN[1:]).save(path)
    with pytest.raises(InputError, match="no header"):
        load(path)
    assert len(load(path, columns=PLAIN[0]).train) == 16
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    with pytest.raises(InputError, match=r"pip install 'fedrt\[excel\]'"):
        load(path)
