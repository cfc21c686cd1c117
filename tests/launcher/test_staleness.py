"""An edit to any of the user's files must never return old numbers as new ones."""

import importlib
import subprocess
import sys

import pytest

import fedrt
from fedrt import InputError
from tests.support import constant_clients, final

METHOD = """
import fedrt
{top}

class Mine(fedrt.FedAvg):
    async def client(self, device, model):
        {inside}
        return {{"update": fedrt.Mean(model.zeros() + amount)}}
"""
WAYS = {
    "import": ("from helper import amount", "", "helper.py"),
    "chain": ("from middle import amount", "", "helper.py"),
    "package": ("from kit.outer import amount", "", "kit/inner.py"),
    "in a function": ("", "from helper import amount", "helper.py"),
    "by name": (
        "import importlib",
        "amount = importlib.import_module('helper').amount",
        "helper.py",
    ),
    "read at import": ("amount = int(open('amount.txt').read().split()[-1])", "", "amount.txt"),
    "read by a worker": ("", "amount = int(open('amount.txt').read().split()[-1])", "amount.txt"),
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    files = dict.fromkeys(["helper.py", "kit/inner.py", "amount.txt", "unused.py"], "amount = 1")
    files |= {"middle.py": "from helper import *", "kit/__init__.py": ""}
    files |= {"kit/outer.py": "from . import inner\namount = inner.amount"}
    (tmp_path / "kit").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    yield tmp_path
    for name in ("helper", "middle", "mine", "kit", "kit.inner", "kit.outer"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(("top", "inside", "edited"), WAYS.values(), ids=list(WAYS))
def test_a_sweep_and_a_resume_notice_every_file(project, top, inside, edited):
    (project / "mine.py").write_text(METHOD.format(top=top, inside=inside))
    clients = constant_clients(2)
    settings = clients | {"algorithm": "mine.py:Mine", "quiet": True, "workers": 1}
    (run,) = fedrt.sweep(out="sweep", **settings).runs
    (project / "unused.py").write_text("amount = 30")
    assert fedrt.sweep(out="sweep", **settings).runs == [run]

    (project / edited).write_text("amount = 20")
    named = f"has changed: .*{edited.rpartition('/')[2]}"
    with pytest.raises(InputError, match=named):
        fedrt.sweep(out="sweep", **settings)
    with pytest.raises(InputError, match=named):
        fedrt.resume(run["folder"], rounds=2, data=clients["data"], model=clients["model"])
    assert final(fedrt.run(out="new", **settings)).item() == 20


def test_two_methods_each_get_their_own_helper(project, train):
    for name, amount in (("first", 2), ("second", 30)):
        (project / name).mkdir()
        (project / name / "helper.py").write_text(f"amount = {amount}")
        (project / name / "mine.py").write_text(METHOD.format(top="", inside=WAYS["import"][0]))
    names = ["first", "second", "first"]
    results = [train(algorithm=f"{name}/mine.py:Mine", **constant_clients(2)) for name in names]
    assert [final(result).item() for result in results] == [2, 30, 2]


def test_an_object_whose_module_was_edited_must_be_reloaded(project, train):
    (project / "mine.py").write_text(
        METHOD.format(top="import helper", inside="amount = helper.amount")
    )
    sys.path.insert(0, str(project))
    settings = constant_clients(2) | {"algorithm": importlib.import_module("mine").Mine}
    train(**settings)
    (project / "helper.py").write_text("amount = 20")
    with pytest.raises(InputError, match=r"helper\.py has changed since Python imported it"):
        train(**settings)
    importlib.reload(sys.modules["helper"])
    assert final(train(**settings)).item() == 20


def test_a_scripts_own_class_counts_with_its_helpers(project):
    call = "fedrt.sweep(algorithm=Mine, model='linear', rounds=1, workers=0, quiet=True)"
    script = METHOD.format(top="import helper", inside="amount = helper.amount") + call
    errors = []
    for edit in ("amount = 1", "amount = 20"):
        (project / "script.py").write_text(script := script + "\n# One more line")
        (project / "helper.py").write_text(edit)
        errors.append(subprocess.run([sys.executable, "script.py"], capture_output=True).stderr)
    assert errors[0] == b""
    assert b"has changed: the code in helper.py." in errors[1]
