import base64
import csv
import io
import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from rich.console import Console

import fedrt
from fedrt.studies.formats import markdown_table
from fedrt.studies.tables import Cell, Table

# A method's name, with something that each format would otherwise act on.
AWKWARD = "=<img src=x>[red]$\\x_$|*a*&%\x1b[2J"
SHOWN = AWKWARD.replace("\x1b", " ")


@pytest.fixture
def report(make_run, runs):
    make_run(AWKWARD, simulated=10, data__name="</title><script>alert(1)</script>")
    make_run("_hidden", clients=(10, 20), data__name="</title><script>alert(1)</script>")
    return fedrt.report(runs)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)


def test_the_page_stands_alone_and_text_stays_text(report):
    page = Page(report.render("html").decode())
    assert SHOWN in page.texts
    assert "script" not in {tag for tag, _ in page.tags}
    assert not [own for _, own in page.tags if not own.get("href", "#").startswith("#")]
    labels = {}
    for own in (own for _, own in page.tags if "src" in own):
        svg = base64.b64decode(own["src"].removeprefix("data:image/svg+xml;base64,"), validate=True)
        texts = ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")
        labels[own["alt"]] = {text.text for text in texts}
    assert list(labels) == [
        "Global accuracy",
        "Where a round's time goes",
        "Per-client accuracy",
        "The partition",
    ]
    axes = {"Rounds", "Traffic", "Seconds", "Simulated seconds"}
    assert labels["Global accuracy"] >= {SHOWN, "_hidden", *axes}
    assert SHOWN in labels["Per-client accuracy"]


def test_the_terminal_shows_markup_as_it_is(report):
    text = io.StringIO()
    report.show(Console(file=text, force_terminal=True, width=200))
    assert SHOWN in text.getvalue()
    assert "\x1b[2J" not in text.getvalue()


def test_csv_holds_numbers_and_no_formula(report):
    first, _ = csv.DictReader(io.StringIO(report.render("csv").decode()))
    assert (first["method"], float(first["personalized_accuracy"])) == (f"'{SHOWN}", 50)


def test_latex_is_escaped(report):
    text = report.render("latex").decode()
    name = (
        r"=\textless{}img src=x\textgreater{}{[}red{]}\$\textbackslash{}x\_\$\textbar{}"
        r"{*}a{*}\&\% {[}2J"
    )
    assert rf"{name} & 1 & =1 & 70.00 & 50.00 & 10.00 & \textbf{{40.00}} \\" in text
    assert text.isascii()


@given(st.text("ab_*`[]()<>|\\&#!~:;/. -", min_size=1).filter(lambda text: text == text.strip()))
def test_markdown_cells_read_back_as_they_were(text):
    source = markdown_table(Table("", "", ["a", "b"], [[Cell(text), Cell("end")]]))
    page = Page(MarkdownIt().enable(["table", "strikethrough"]).render(source))
    assert [own for own in page.texts if own.strip()] == ["a", "b", text, "end"]
    assert {tag for tag, _ in page.tags} == {"table", "thead", "tbody", "tr", "th", "td"}


def test_a_folder_gets_every_format_and_only_reports_are_overwritten(
    fedrt_command, make_run, tmp_path
):
    make_run(curve=(None,))
    status, out, _ = fedrt_command("report", "runs", "out=paper", "format=csv")
    assert (status, out.splitlines()[1].split(",")[:3]) == (0, ["", "FedAvg", "1"])
    files = sorted((tmp_path / "paper").iterdir())
    assert [file.suffix for file in files] == [".csv", ".html", ".md", ".pdf", ".tex"]
    assert len(re.findall(rb"/Type /Page\b", files[3].read_bytes())) == 3
    assert len(fedrt.studies.reporting.destinations("paper")) == 5
    files[4].write_text("My paper")
    assert fedrt_command("report", "runs", "out=paper")[0] == 2
    assert files[4].read_text() == "My paper"


# The page allows no script, so another page frames it and reports what it finds.
PROBE = """<body><iframe src="report.html" width="420" height="600"></iframe><script>
onload = () => {
  const page = frames[0].document;
  document.body.textContent = JSON.stringify({
    images: [...page.images].map(image => image.naturalWidth > 0),
    methods: [...page.querySelector("tbody").rows].map(row => row.cells[0].innerText),
    scripts: page.scripts.length,
    overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
    deadLinks: [...page.links].filter(link => !page.querySelector(link.hash)).length,
    rule: getComputedStyle(page.querySelector("table")).borderTopWidth,
  });
};
</script>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_the_page_in_chromium(make_run, runs, tmp_path):
    for alpha in (0.1, 0.5):
        make_run(AWKWARD, partition__alpha=alpha)
    fedrt.report(runs).save(tmp_path / "report.html")
    (tmp_path / "probe.html").write_text(PROBE)
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--allow-file-access-from-files",
        "--dump-dom",
    ]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = ["chromium", *flags, f"--user-data-dir={tmp_path / 'profile'}"]
    dom = subprocess.run(
        [*command, (tmp_path / "probe.html").as_uri()], capture_output=True, check=True, timeout=120
    ).stdout.decode()
    assert json.loads("".join(Page(dom).texts)) == {
        "images": [True] * 9,
        "methods": [SHOWN],
        "scripts": 0,
        "overflows": False,
        "deadLinks": 0,
        "rule": "2px",
    }
