"""Tables as terminal text, Markdown and LaTeX, and records as CSV. Users' text stays text."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

from fedrt.results.files import guard_cell
from fedrt.studies.keys import printable
from fedrt.studies.tables import Cell, Table

# In every saved report, so that only a report is ever overwritten by one.
MARK = "Written by fedrt report"
_LATEX = {
    **{letter: f"\\{letter}" for letter in "#$%&_{}"},
    **{letter: f"{{{letter}}}" for letter in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "±": r"$\pm$",
    "†": r"\dag{}",
}


@dataclass(frozen=True)
class Section:
    title: str
    tables: list[Table]


def to_terminal(console: Console, sections: Sequence[Section], warnings: Sequence[str]) -> None:
    for section in sections:
        for table in section.tables:
            shown = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
            for index, name in enumerate(table.header):
                side: Any = "left" if index < table.labels else "right"
                shown.add_column(Text(printable(name)), justify=side, overflow="fold")
            for row in table.rows:
                shown.add_row(*(Text(_plain(cell), "bold" * cell.best) for cell in row))
            console.print(Text(printable(_title(section, table)), "bold"), soft_wrap=True)
            console.print(shown)
            console.print(
                Text(printable(table.note), "dim"),
                soft_wrap=True,
                end="\n\n" if table.note else "\n",
            )
    for warning in warnings:
        console.print(Text(f"Warning: {printable(warning)}", "yellow"), soft_wrap=True)


def to_markdown(sections: Sequence[Section], warnings: Sequence[str]) -> str:
    lines = [f"<!-- {MARK} -->", ""]
    if warnings:
        lines += ["## Warnings", "", *(f"- {escape_markdown(own)}" for own in warnings), ""]
    for section in sections:
        for table in section.tables:
            lines += [
                f"## {escape_markdown(_title(section, table))}",
                "",
                markdown_table(table),
                "",
            ]
    return "\n".join(lines)


def markdown_table(table: Table) -> str:
    def cell(own: Cell) -> str:
        return f"**{escape_markdown(_plain(own))}**" if own.best else escape_markdown(_plain(own))

    rule = ["---" if index < table.labels else "---:" for index in range(len(table.header))]
    rows = [map(escape_markdown, table.header), rule, *(map(cell, row) for row in table.rows)]
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([*lines, "", escape_markdown(table.note)] if table.note else lines)


def escape_markdown(text: str) -> str:
    """Also against GitHub's links and mathematics. An underscore inside a word is harmless."""
    special = r"[\\`*\[\]<>|#!~&$@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.|^[-+](?= )"
    return re.sub(special, r"\\\g<0>", printable(text))


def to_latex(sections: Sequence[Section], warnings: Sequence[str]) -> str:
    def cell(own: Cell) -> str:
        text = f"\\textbf{{{_latex(own.text)}}}" if own.best else _latex(own.text)
        text += f" $\\pm$ {_latex(own.spread)}" if own.spread else ""
        return f"{text} {_latex(own.remark)}" if own.remark else text

    lines = [f"% {MARK}. It needs \\usepackage{{booktabs}}."]
    lines += [f"% Warning: {_latex(warning)}" for warning in warnings]
    for section in sections:
        for table in section.tables:
            columns = "l" * table.labels + "r" * (len(table.header) - table.labels)
            if table.labels == len(table.header):
                columns = columns[:-1] + r"p{0.5\linewidth}"
            caption = f"{_latex(_title(section, table))}. {_latex(table.note)}".strip()
            lines += [
                "",
                r"\begin{table}[ht]",
                r"\centering\small",
                f"\\caption{{{caption}}}",
                f"\\begin{{tabular}}{{{columns}}}",
                r"\toprule",
                " & ".join(map(_latex, table.header)) + r" \\",
                r"\midrule",
                *(" & ".join(map(cell, row)) + r" \\" for row in table.rows),
                r"\bottomrule",
                r"\end{tabular}",
                r"\end{table}",
            ]
    return "\n".join(lines) + "\n"


def to_csv(records: Sequence[dict[str, Any]]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(records[0]), lineterminator="\n")
    writer.writerow({key: printable(key) for key in records[0]})
    for record in records:
        writer.writerow(
            {
                k: guard_cell(printable(v).strip()) if isinstance(v, str) else v
                for k, v in record.items()
            }
        )
    return text.getvalue()


def _title(section: Section, table: Table) -> str:
    return f"{table.title}: {section.title}" if section.title else table.title


def _plain(cell: Cell) -> str:
    text = f"{cell.text} ± {cell.spread}" if cell.spread else cell.text
    return printable(f"{text} {cell.remark}".strip() if cell.remark else text)


def _latex(text: str) -> str:
    return "".join(_LATEX.get(letter, letter) for letter in printable(text)).replace("--", "-{}-{}")
