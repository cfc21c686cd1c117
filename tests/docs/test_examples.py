"""The examples that need public data run on made-up data."""

import importlib
import json
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture
def example(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module


@pytest.fixture
def folder(tmp_path):
    """The old are ill, and in Switzerland so is everybody. Each file has one gap."""
    random = np.random.default_rng(0)
    for name in ("cleveland", "hungarian", "switzerland", "va"):
        table = random.integers(1, 5, (31, 14))
        table[:, -1] = np.arange(31) % 5 if name != "switzerland" else 1
        table[:, 0] += 40 * (table[:, -1] > 0)
        rows = [",".join(map(str, row)) for row in table]
        rows[0] = "?," + rows[0].partition(",")[2]
        (tmp_path / f"processed.{name}.data").write_text("\n".join(rows))
    return tmp_path


def test_hospitals_shows_what_is_undefined_and_what_is_not_the_original(example, folder, capsys):
    example("hospitals").main(folder, seeds=1, rounds=1)
    printed, warned = capsys.readouterr()
    rows = [line.split(" | ") for line in printed.splitlines()[2:]]
    assert [row[3] for row in rows] == ["undefined"] * 4
    assert warned.count("is not UCI's file") == 4


def test_flamby_drops_the_gaps_and_trains_on_two_thirds(example, folder, capsys):
    example("flamby").main(folder, seeds=1, share=0)
    printed = capsys.readouterr().out
    assert "76 training rows and 44 test rows" in printed
    assert printed.count("±") == 7


def test_segmentation_has_the_same_dice_by_hand(example, tmp_path, capsys):
    images = np.random.default_rng(0).integers(0, 256, (20, 28, 28), np.uint8)
    np.savez("mnist.npz", x_train=images, x_test=images[:4])
    example("segmentation").main("mnist.npz", rounds=1)
    (summary,) = tmp_path.glob("runs/*/summary.json")
    dice = json.loads(summary.read_text())["final_dice"]
    assert f"Dice of the model's: {dice:.3f}" in capsys.readouterr().out
