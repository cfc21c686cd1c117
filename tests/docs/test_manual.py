"""The manual's examples run, its links lead somewhere, and its reference is current."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

import fedrt
from fedrt.launcher.configure import configure
from fedrt.launcher.settings import parse_words, read_source
from fedrt.simulation import profiles
from fedrt.studies.running import Sweep

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
# Its examples are fragments of examples/feddyn.py and of a test, which test_tutorial.py runs.
TUTORIAL = "writing-a-method.md"


def blocks(language):
    return [
        pytest.param(text, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, text in enumerate(
            re.findall(rf"(?ms)^```{language}\n(.*?)^```$", page.read_text("utf-8"))
        )
        if page.name != TUTORIAL
    ]


def commands():
    lines = (line for page in PAGES for line in page.read_text("utf-8").splitlines())
    found = (re.match(r"(?:torchrun .*-m )?fedrt (run|sweep) ([^\[].*)", line) for line in lines)
    return [(own[1], shlex.split(own[2], comments=True)) for own in found if own]


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("code", blocks("python"))
def test_a_python_example_runs(code, tmp_path):
    if '"runs/ditto"' in code:
        fedrt.run(algorithm="ditto", rounds=1, workers=0, out="runs/ditto")
    (tmp_path / "example.py").write_text(code, "utf-8")
    names = runpy.run_path("example.py", run_name="__main__")
    methods = [own for own in names.values() if getattr(own, "__module__", "") == "__main__"]
    for method in (own for own in methods if fedrt.Algorithm in getattr(own, "__mro__", ())):
        assert fedrt.run(algorithm=method, rounds=3, workers=0).summary["final_accuracy"] > 80
    assert list(tmp_path.glob("runs/**/summary.json")) or list(tmp_path.glob("*.safetensors"))


@pytest.mark.parametrize("text", blocks("toml"))
def test_a_toml_example_is_valid(text, tmp_path):
    (tmp_path / "example.toml").write_text(text, "utf-8")
    assert Sweep.of(tmp_path / "example.toml", {}).points


@pytest.mark.parametrize("text", blocks("csv"))
def test_a_table_of_devices_is_valid(text, tmp_path):
    (tmp_path / "example.csv").write_text(text, "utf-8")
    assert len(profiles.read(tmp_path / "example.csv")) == text.count("\n") - 1


@pytest.mark.parametrize(("command", "words"), commands(), ids=str)
def test_a_command_has_valid_settings(command, words, fedrt_command):
    """The reader's own files are left out, and nothing is trained or downloaded."""
    words = [word.replace("examples/", f"{ROOT}/examples/") for word in words]
    words = [re.sub(r"my_\w+\.py:\w+,", "", word) for word in words]
    words = [word for word in words if "=my_" not in word]
    if command == "sweep":
        status, _, errors = fedrt_command("sweep", *words, "dry_run=true")
        assert status == 0, errors
    else:
        source, layer = parse_words(words)
        assert configure([read_source(source) if source else {}, layer]).rounds


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8").lower())
            assert anchor in [re.sub(r"[^\w -]", "", own).replace(" ", "-") for own in titles]


def test_the_reference_is_current():
    generator = runpy.run_path(str(ROOT / "docs" / "options.py"))
    assert generator["PAGE"].read_text("utf-8") == generator["render"](), "python docs/options.py"


def test_the_public_surface_is_listed():
    text = (ROOT / "docs" / "configuration.md").read_text("utf-8").partition("stays stable")[2]
    assert [name for name in fedrt.__all__ if not re.search(rf"[`.]{name}`", text)] == []
