"""An edit to any of the user's files must never return old numbers as new ones."""

import importlib
import pickle
import runpy
import shutil
import subprocess
import sys
import time
from subprocess import PIPE

import pytest
import torch
from safetensors.torch import load_file, save_file

import fedrt
from fedrt import InputError
from fedrt.launcher import processes
from fedrt.launcher.placement import Host
from fedrt.launcher.prepare import load_job
from fedrt.launcher.shipping import Shipment
from fedrt.studies import lanes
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


@pytest.fixture
def afresh(monkeypatch):
    """Processes start as they do on a GPU host."""
    for module in (processes, lanes):
        monkeypatch.setattr(module, "ready_to_fork", lambda threads: False)


def with_helpers(project, amounts, **imported):
    for amount in set(amounts):
        (folder := project / f"by{amount}").mkdir()
        (folder / "helper.py").write_text(f"amount = {amount}")
        (folder / "mine.py").write_text(METHOD.format(**{"top": "", "inside": ""} | imported))
    return [f"by{amount}/mine.py:Mine" for amount in amounts]


def test_two_methods_each_get_their_own_helper(project, train):
    methods = with_helpers(project, [2, 30, 2], inside=WAYS["import"][0])
    results = [train(algorithm=method, **constant_clients(2)) for method in methods]
    assert [final(result).item() for result in results] == [2, 30, 2]


@pytest.mark.skipif(Host.here("cpu").quota < 2, reason="Needs two cores.")
@pytest.mark.parametrize("where", ["top", "inside"])
def test_so_they_do_in_lanes_that_start_afresh(project, afresh, where):
    methods = with_helpers(project, [2, 30, 400], **{where: WAYS["import"][0]})
    settings = constant_clients(2) | {"workers": 0, "quiet": True}
    fedrt.sweep(algorithm=methods, out="sweep", parallel=2, **settings)
    amounts = {
        fedrt.load(run).config["algorithm"]["name"]: load_file(run / "model.safetensors")["w"]
        for run in project.glob("sweep/*-*")
    }
    assert [amounts[f"{project}/{method}"].item() for method in methods] == [2, 30, 400]


def test_a_new_rank_gives_a_method_and_a_loss_their_own_helpers(project, train, afresh):
    method, _ = with_helpers(project, [2, 30], top=WAYS["import"][0])
    (project / "by30" / "own.py").write_text(
        "from helper import amount\nassert amount == 30\n"
        "def loss(outputs, targets): return (outputs - targets).square().mean()"
    )
    settings = constant_clients(2) | {"algorithm": method, "loss": "by30/own.py:loss"}
    assert final(train(workers=1, **settings)).item() == 2


def test_a_process_that_lasts_takes_up_an_edit(project):
    (method,) = with_helpers(project, [2], top=WAYS["import"][0])
    opening = (
        "import pickle, sys\nfor _ in range(2):\n"
        "    method = pickle.load(sys.stdin.buffer).open().config.algorithm\n"
        "    print(method.client.__globals__['amount'], flush=True)"
    )
    amounts = []
    with subprocess.Popen([sys.executable, "-Pc", opening], stdin=PIPE, stdout=PIPE) as lane:
        for amount in (2, 30):
            (project / "by2" / "helper.py").write_text(f"amount = {amount}")
            pickle.dump(Shipment.of(load_job([{"algorithm": method}])), lane.stdin)
            lane.stdin.flush()
            amounts.append(int(lane.stdout.readline()))
    assert amounts == [2, 30]


def test_a_new_rank_imports_no_file_of_an_earlier_run(project, train, afresh, monkeypatch):
    (project / "mine.py").write_text(METHOD.format(top=WAYS["read at import"][0], inside=""))
    assert final(train(algorithm="mine.py:Mine", **constant_clients(2))).item() == 1
    monkeypatch.chdir(project / "kit")
    assert len(train(workers=1, **constant_clients(2)).rounds) == 1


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


def test_an_edit_between_the_import_and_the_first_run_is_noticed(project, train, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    (project / "mine.py").write_text(METHOD.format(top="from helper import amount", inside=""))
    sys.path.insert(0, str(project))
    method = importlib.import_module("mine").Mine
    (project / "helper.py").write_text("amount = 20")
    with pytest.raises(InputError, match=r"helper\.py has changed since Python imported it"):
        train(algorithm=method, **constant_clients(2))


HELPER = """
import json
TABLE = json.load(open("table.json"))
def amount_of():
    return 1
REGISTRY = {"own": amount_of}
"""


@pytest.mark.parametrize(
    ("top", "amount", "edited", "named"),
    [
        ("import helper", "helper.amount_of()", "helper.py", "the code in helper.py"),
        ("from helper import REGISTRY", "REGISTRY['own']()", "helper.py", "the code in helper.py"),
        ("from helper import TABLE", "TABLE['amount']", "table.json", "the value of TABLE"),
        ("import helper", "helper.TABLE['amount']", "table.json", "the value of TABLE in helper"),
        ("", "load_file('w.safetensors')['amount'].item()", "w.safetensors", "w.safetensors"),
    ],
)
def test_a_scripts_own_class_counts_with_all_that_it_names(project, top, amount, edited, named):
    (project / "helper.py").write_text(HELPER)
    (project / "table.json").write_text('{"amount": 1}')
    save_file({"amount": torch.ones(1)}, project / "w.safetensors")
    call = "fedrt.sweep(algorithm=Mine, model='linear', rounds=1, workers=0, quiet=True)\n"
    top = f"from safetensors.torch import load_file\nLOG = []\n{top}"
    script = METHOD.format(top=top, inside=f"amount = {amount}; LOG.append(1)") + 2 * call

    def run():
        sys.modules.pop("helper", None)
        (project / "script.py").write_text(script + f"# {time.time()}")
        runpy.run_path("script.py", run_name="__main__")

    sys.path.insert(0, str(project))
    run()
    run()
    if edited == "w.safetensors":
        save_file({"amount": torch.zeros(1)}, project / edited)
    else:
        (project / edited).write_text((project / edited).read_text().replace("1", "20"))
    with pytest.raises(InputError, match=f"has changed: {named}"):
        run()


def test_a_copy_of_a_project_goes_by_its_own_files(project, monkeypatch):
    (project / "mine.py").write_text(METHOD.format(top="", inside=WAYS["read by a worker"][1]))
    settings = constant_clients(2) | {"algorithm": f"{project}/mine.py:Mine", "quiet": True}
    fedrt.sweep(out="sweep", workers=0, **settings)
    monkeypatch.chdir(shutil.copytree(project / "sweep", project / "copy" / "sweep").parent)
    fedrt.sweep(out="sweep", workers=0, **settings)
    (project / "copy" / "amount.txt").write_text("20")
    with pytest.raises(InputError, match=r"has changed: amount\.txt"):
        fedrt.sweep(out="sweep", workers=0, **settings)
