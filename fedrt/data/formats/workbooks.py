"""Excel and OpenDocument workbooks. Each sheet is read as the table that it would be saved as."""

import csv
import io
from functools import partial
from pathlib import Path
from typing import Any

from fedrt.base.errors import InputError, unknown
from fedrt.data.formats import delimited, groups, names
from fedrt.data.formats.headers import NoHeader
from fedrt.data.raw import Raw
from fedrt.data.reading import Reading
from fedrt.data.spelling import listed, loose, note
from fedrt.data.unlabelled import Unlabelled, first_labelled


def read(path: Path, reading: Reading, as_clients: bool) -> Raw:
    """Sheets are to a workbook what files are to a folder: splits, and perhaps clients."""
    texts, every = sheets(path, reading)
    tables, faults = {}, []
    for name, text in texts.items():
        try:
            tables[name] = delimited.from_lines(io.StringIO(text), reading, _place(path, name))
        except (NoHeader, Unlabelled) as error:
            if reading.sheets:
                raise
            faults.append(error)
    if not tables:
        raise Unlabelled(faults[0] if faults else f"{path} has only empty sheets. Check the file.")
    if not reading.sheets:
        largest = max(tables.values(), key=lambda raw: len(raw.train))
        tables = {name: raw for name, raw in tables.items() if groups.are_related(raw, largest)}
    used = []

    def gather(split: names.Split | None, own: list[str]) -> Raw:
        used.extend(own)
        parts, places = [tables[name] for name in own], [_place(path, name) for name in own]
        if not reading.sheets:
            _require_distinct(parts, places)
        if as_clients:
            return groups.as_clients(parts, own, split, places, reading, "sheet")
        notes = note(f"Sheets of {path.name} that are pooled", own if own[1:] else ())
        return groups.pooled(parts, places, reading).noting(*notes)

    stems = {name: name for name in tables if reading.names == "auto"}
    splits = names.divide(stems, dict.fromkeys(tables, "sheet"))
    held_out = {
        f"Sheet {listed(splits[split])}": partial(gather, split, splits[split])
        for split in names.HELD_OUT
        if split in splits
    }
    train = gather("train", splits["train"]) if splits else gather(None, list(tables))
    raw = first_labelled(train, held_out, reading)
    return raw.noting(*note(f"Sheets of {path.name} not used", (n for n in every if n not in used)))


def _require_distinct(parts: list[Raw], places: list[str]) -> None:
    known: set[int] = set()
    for earlier, part, place in zip(parts, parts[1:], places[1:], strict=False):
        known |= groups.rows_of(earlier)
        if groups.repeats(part, known):
            raise InputError(
                f"{place}, largely repeats the rows of an earlier sheet. Name the sheets to read "
                "in data.sheets."
            )


def _place(path: Path, sheet: str) -> str:
    return f"{path}, sheet '{sheet}'"


def sheets(path: Path, reading: Reading) -> tuple[dict[str, str], list[str]]:
    """The text of the sheets to try, and the names of all that are not empty."""
    try:
        from python_calamine import CalamineWorkbook, SheetVisibleEnum
    except ImportError as error:
        raise InputError(
            f"{path} is a workbook. To read it, run: pip install 'fedrt[excel]'"
        ) from error
    with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
        shown = [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
        for name in reading.sheets or ():
            if loose(name) not in map(loose, book.sheet_names):
                raise unknown(f"sheet in {path}", name, book.sheet_names)
        wanted = list(map(loose, reading.sheets or shown))
        texts = {
            name: _as_text(book, name, reading)
            for name in book.sheet_names
            if loose(name) in wanted
        }
        filled = [name for name in book.sheet_names if name not in texts or texts[name].strip()]
    return {name: texts[name] for name in filled if name in texts}, filled


def _as_text(book: Any, name: str, reading: Reading) -> str:
    from python_calamine import MergedCellsNotSupported

    try:
        sheet = book.get_sheet_by_name(name, load_merged_cells=True)
        merged = sheet.merged_cell_ranges
    except MergedCellsNotSupported:
        sheet, merged = book.get_sheet_by_name(name, load_merged_cells=False), []
    rows = sheet.to_python(skip_empty_area=False)
    # A cell that is merged down a column holds for each of its rows.
    for (top, left), (bottom, _) in merged:
        for row in rows[top + 1 : bottom + 1]:
            row[left : left + 1] = rows[top][left : left + 1]
    mark, margin = "," if reading.decimal == "comma" else ".", (sheet.start or (0, 0))[1]
    text = io.StringIO()
    csv.writer(text, "excel-tab").writerows([_spelt(c, mark) for c in row[margin:]] for row in rows)
    return text.getvalue()


def _spelt(cell: object, mark: str) -> str:
    if not isinstance(cell, float):
        return str(cell).upper() if isinstance(cell, bool) else " ".join(str(cell).split())
    text = repr(cell).removesuffix(".0")
    # With three digits after it, the mark could be taken to group thousands.
    return (text + "0" * (text[-4:-3] == ".")).replace(".", mark)
