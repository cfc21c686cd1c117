"""The checks that every built-in method passes, to run on a method of your own.

    python -m fedrt.testing my_method.py:MyMethod algorithm.strength=0.1

With pytest:

    suite = Suite("my_method.py:MyMethod", {"algorithm.strength": 0.1})

    @pytest.mark.parametrize("check", CHECKS)
    def test_my_method(check):
        check(suite)
"""

import contextlib
import itertools
import math
import sys
import tempfile
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

import fedrt
from fedrt.launcher.methods import choose
from fedrt.launcher.settings import parse_words

__all__ = ["CHECKS", "Suite"]

LEARNING_ROUNDS, LEARNING_ACCURACY = 5, 60
ROUNDING = 1e-6
# Clients of unequal size in two stacks, of whom some come twice and some never.
SMALL = {
    "model": "fedrt.testing:Network",
    "partition": "dirichlet",
    "clients": 8,
    "cohort": 4,
    "rounds": 3,
    "local.batch_size": 128,
    "local.lr": 0.05,
    "local.momentum": 0.5,
    "engine.stack": 2,
}
# In float64, a difference that is more than rounding stands out.
PRECISE = {"model": "fedrt.testing:PreciseNetwork", "engine": "stacked"}


class Network(nn.Sequential):
    def __init__(self) -> None:
        hidden = nn.Linear(64, 16, bias=False), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1)
        super().__init__(nn.Flatten(), *hidden, nn.Linear(16, 10))


class PreciseNetwork(Network):
    def __init__(self) -> None:
        super().__init__()
        self.double()


class Suite:
    """A method, named as `algorithm=` names it, and settings for all of its runs on `digits`.

    A check raises `AssertionError` with what it found. Checks share their runs.
    """

    def __init__(self, algorithm: str, settings: Mapping[str, Any] | None = None) -> None:
        self.settings = {"algorithm": algorithm, "engine.threads": 1, **(settings or {})}
        self._scratch = tempfile.TemporaryDirectory(prefix="fedrt-testing-")
        self._folders = (Path(self._scratch.name, str(number)) for number in itertools.count())

    def learns(self) -> None:
        """With the default model and local settings, clients pass 60% within five rounds."""
        accuracy = self._run({"rounds": LEARNING_ROUNDS}).summary["personalized_accuracy"]
        _require(
            accuracy > LEARNING_ACCURACY,
            f"The clients reached {accuracy:.1f}%, not {LEARNING_ACCURACY}%. "
            "Put the settings that the method needs in its `defaults`.",
        )

    def handles_batch_norm(self) -> None:
        """Running statistics are learned, and no variance turns negative."""
        model = self.small.personal_model(min(self.small.rounds[-1]["clients"], default=0))
        variances = torch.cat([t for name, t in model.named_buffers() if "running_var" in name])
        _require(
            bool((variances > 0).all()),
            "A BatchNorm variance is not positive. Extrapolate only `weights.parameters`, and give "
            "buffers the plain mean.",
        )
        _require(
            bool((variances != 1).any()),
            "BatchNorm statistics never moved. Keep or upload the buffers with the parameters.",
        )

    def engines_agree(self) -> None:
        """The stacked engine gives the sequential one's results, to rounding."""
        _require_close(
            self._precise,
            self._run(SMALL | PRECISE | {"engine": "sequential"}),
            "the two engines. A rule must treat each row of a batch, and each client, by itself",
        )

    def transfers_agree(self) -> None:
        """`transfer=pooled` gives the same results, to rounding. Asynchronous methods lack it."""
        if choose(self.settings["algorithm"]).asynchronous:
            return
        _require_close(
            self._precise,
            self._run(SMALL | PRECISE | {"transfer": "pooled"}),
            "the two transfer modes",
        )

    def workers_agree(self) -> None:
        """A saved configuration gives the same bits in one process and on two workers."""
        saved = self.small.folder / "config.toml"
        again = fedrt.run(saved, workers=2, quiet=True, out=next(self._folders))
        _require_same(self.small, again, "on two workers")

    def resumes(self) -> None:
        """A run that is stopped and resumed ends with the same bits as an unbroken one."""

        def stop(record: dict[str, Any]) -> None:
            if record["round"] == 2:
                raise RuntimeError("This stop is on purpose.")

        unbroken, folder = self.small, next(self._folders)
        with contextlib.suppress(fedrt.RunError):
            self._run(SMALL | {"checkpoint.every": 1, "on_round": stop, "out": folder})
        _require_same(unbroken, fedrt.resume(folder, quiet=True), "when stopped and resumed")

    @cached_property
    def small(self) -> fedrt.Result:
        """Three rounds of `Network`, for checks of your own."""
        return self._run(SMALL)

    @cached_property
    def _precise(self) -> fedrt.Result:
        return self._run(SMALL | PRECISE)

    def _run(self, settings: Mapping[str, Any]) -> fedrt.Result:
        own: dict[str, Any] = {"workers": 0, "quiet": True, "out": next(self._folders)}
        return fedrt.run(**own | dict(settings) | self.settings)


CHECKS = (
    Suite.learns,
    Suite.handles_batch_norm,
    Suite.engines_agree,
    Suite.transfers_agree,
    Suite.workers_agree,
    Suite.resumes,
)


def _require(condition: bool, complaint: str) -> None:
    if not condition:
        raise AssertionError(complaint)


def _losses(result: fedrt.Result) -> dict[str, float]:
    losses = {f"client {row['client']}'s final loss": row["loss"] for row in result.clients}
    for record in result.rounds:
        losses |= {f"round {record['round']}'s {k}": record[k] for k in ("train_loss", "test_loss")}
    return {name: loss for name, loss in losses.items() if loss is not None}


def _require_close(first: fedrt.Result, second: fedrt.Result, between: str) -> None:
    ours, theirs = _losses(first), _losses(second)
    for name in ours | theirs:
        one, other = ours.get(name, math.nan), theirs.get(name, math.nan)
        _require(
            math.isclose(one, other, rel_tol=ROUNDING),
            f"Results differ between {between}: {name} is {one} and {other}.",
        )


def _require_same(first: fedrt.Result, second: fedrt.Result, when: str) -> None:
    _require(
        first.summary["state_sha256"] == second.summary["state_sha256"]
        and _losses(first) == _losses(second),
        f"The run ends differently {when}. Keep all that lasts in `fed.state` or `device.state`, "
        "and draw from `fed.random` or `device.random`.",
    )


def main(words: list[str]) -> int:
    failures = 0
    try:
        algorithm, settings = parse_words(words)
        if algorithm is None:
            raise fedrt.InputError("Write: python -m fedrt.testing FILE.py:CLASS [key=value ...]")
        suite = Suite(algorithm, settings)
        for check in CHECKS:
            try:
                check(suite)
                print(f"ok    {check.__name__}")
            except (AssertionError, fedrt.RunError) as failure:
                print(f"FAIL  {check.__name__}: {failure}")
                failures += 1
    except fedrt.InputError as refusal:
        print(refusal, file=sys.stderr)
        return 2
    return min(failures, 1)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
