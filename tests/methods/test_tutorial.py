"""The method of docs/writing-a-method.md does what the page says."""

import os
import re
import subprocess
import sys
from pathlib import Path

import torch

import fedrt
from fedrt.testing import main
from tests.methods.harness import Run, assert_same, vector, with_vector

ROOT = Path(__file__).parents[2]
FILE = ROOT / "examples" / "feddyn.py"
METHOD = f"{FILE}:FedDyn"


def test_the_page_shows_the_file():
    page = (ROOT / "docs" / "writing-a-method.md").read_text("utf-8")
    assert re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0] in FILE.read_text("utf-8")


def test_matches_the_papers_objective():
    def regularizer(anchor, memory):
        def term(module):
            own = torch.nn.utils.parameters_to_vector(module.parameters())
            return 0.3 / 2 * (own - anchor).square().sum() - memory @ own

        return term

    run = Run(METHOD, {"alpha": 0.3}, cohort=3, rounds=3)
    model = run.start()
    memories = torch.zeros(4, len(vector(model))).double()
    for round, cohort in enumerate(run.cohorts, 1):
        start = vector(model)
        ends = [
            vector(run.sgd(model, run.batches(round, c), regularizer(start, memories[c])))
            for c in cohort
        ]
        memories[cohort] -= 0.3 * (torch.stack(ends) - start)
        model = with_vector(model, sum(ends) / 3 - memories.mean(0) / 0.3)
    assert_same(run.model, model)


def test_passes_the_common_suite(capsys):
    assert main([METHOD, "algorithm.alpha=0.1"]) == 0, capsys.readouterr().out


def test_runs_under_torchrun(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    words = ["algorithm=examples/feddyn.py:FedDyn", "rounds=2", f"out={tmp_path / 'ranks'}"]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    command = [*torchrun, "-m", "fedrt", "run", *words]
    subprocess.run(command, cwd=ROOT, env=environment, check=True, timeout=300)
    ranks = fedrt.load(tmp_path / "ranks")
    alone = fedrt.run(ranks.folder / "config.toml", workers=0, quiet=True, out=tmp_path / "alone")
    assert ranks.config["workers"] == 1
    assert ranks.summary["state_sha256"] == alone.summary["state_sha256"]
