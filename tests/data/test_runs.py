"""From a user's file to a finished run."""

import json

import numpy as np
import pytest
import torch
from torch import nn

import fedrt
from fedrt.launcher.commands import partition_command

RNG = np.random.default_rng(0)
SIZES = {"a": 0, "b": 1, "c": 33, "d": 33}


@pytest.fixture
def run(tmp_path):
    def run(source=None, **settings):
        out = tmp_path / f"run{len(list(tmp_path.glob('run*')))}"
        usual = {"workers": 0, "quiet": True, "rounds": 2, "out": out}
        return fedrt.run(source, **usual | settings)

    return run


@pytest.mark.parametrize("engine", ["stacked", "sequential"])
@pytest.mark.parametrize("model", ["mlp", "mlp_bn"])
def test_clients_of_0_1_and_33_examples(run, tmp_path, model, engine):
    owners = np.repeat(list(SIZES), list(SIZES.values()))
    tested = np.repeat(["a", "b", "c"], 4)
    np.savez(
        tmp_path / "data.npz",
        x_train=RNG.normal(size=(67, 4)),
        y_train=np.arange(67) % 2,
        x_test=RNG.normal(size=(12, 4)),
        y_test=np.arange(12) % 2,
        client_train=owners,
        client_test=tested,
    )
    data = {"path": tmp_path / "data.npz"}
    result = run(data=data, model=model, engine=engine, local={"batch_size": 32})

    assert [record["clients"] for record in result.rounds] == [[1, 2, 3]] * 2
    assert all(np.isfinite(record["train_loss"]) for record in result.rounds)
    assert all(tensor.isfinite().all() for tensor in result.model().state_dict().values())
    counted = result.summary["clients"]
    assert (counted["without_training_data"], counted["without_test_data"]) == (1, 1)
    rows = {row["name"]: row for row in result.clients}
    assert {name: row["train_size"] for name, row in rows.items()} == SIZES
    assert (rows["a"]["rounds"], rows["d"]["accuracy"]) == (0, None)
    scored = [rows[name]["accuracy"] for name in "abc"]
    assert result.summary["personalized_accuracy"] == pytest.approx(np.mean(scored))


@pytest.fixture
def table():
    values = RNG.normal(size=(60, 2)).round(2)
    rows = [
        [str(1001 + i), f"Zürich {i % 3}", str(a), str(b), "yes" if a > b else "no"]
        for i, (a, b) in enumerate(values)
    ]
    return [["id", "client", "height", "weight", "label"], *rows]


def test_files_from_a_spreadsheet_and_from_windows_give_the_same_model(run, tmp_path, table):
    clean, saved = tmp_path / "clean.csv", tmp_path / "saved.csv"
    clean.write_text("".join(",".join(row) + "\n" for row in table), "utf-8")
    rows = [";".join(row).replace(".", ",") for row in table]
    lines = ["Survey 2024;;;;", ";;;;", rows[0].upper(), *rows[1:], ";;;;", ""]
    saved.write_bytes("\r\n".join(lines).encode("cp1252"))
    settings = tmp_path / "settings.toml"
    settings.write_bytes(f"[data]\r\npath = '{saved}'\r\n".encode("utf-8-sig"))

    first, second = run(data={"path": clean}), run(settings)
    assert first.summary["model_sha256"] == second.summary["model_sha256"]
    assert (
        first.summary["model_sha256"] != run(data={"path": clean}, seed=1).summary["model_sha256"]
    )
    assert any("'id' is left out" in note for note in first.summary["notes"])
    assert any("The test set is 12 of the 60" in note for note in first.summary["notes"])


def test_the_saved_transform_takes_a_raw_row_to_the_models_answer(run, tmp_path, table):
    for name, rows in (("train", table[1:41]), ("test", table[41:])):
        (tmp_path / f"{name}.csv").write_text("\n".join(map(",".join, [table[0], *rows])))
    result = run(data={"path": tmp_path / "train.csv", "test_path": tmp_path / "test.csv"})
    transform = json.loads((result.folder / "transform.json").read_text())
    raw = [dict(zip(table[0], row, strict=True)) for row in table[41:]]
    inputs = [
        [(float(row[c["name"]]) - c["mean"]) / c["std"] for c in transform["columns"]]
        for row in raw
    ]
    labels = [transform["classes"].index(row["label"]) for row in raw]
    loss = nn.functional.cross_entropy(result.model()(torch.tensor(inputs)), torch.tensor(labels))
    assert loss.item() == pytest.approx(result.summary["final_loss"], rel=1e-5)


def test_a_split_saved_by_the_command_gives_another_run_the_same_clients(run, tmp_path, capsys):
    split, picture = tmp_path / "split.safetensors", tmp_path / "split.png"
    words = ["clients=5", "partition=label_skew", "seed=3"]
    partition_command([*words, f"save={split}", f"plot={picture}"])
    printed = capsys.readouterr().out
    assert "5 clients hold 1,433 of the 1,433 training examples." in printed
    assert "Classes a client: least 2, mean 2.0, most 2, of 10" in printed
    assert picture.read_bytes().startswith(b"\x89PNG")

    brief = {"model": "linear", "rounds": 1, "local": {"steps": 3}}
    drawn = run(clients=5, partition="label_skew", seed=3, **brief)
    loaded = [run(partition={"name": "saved", "path": split}, seed=s, **brief) for s in (3, 4)]
    assert loaded[0].summary["model_sha256"] == drawn.summary["model_sha256"]
    for column in ("train_size", "test_size"):
        assert [row[column] for row in loaded[1].clients] == [row[column] for row in drawn.clients]
    again = run(loaded[1].folder / "config.toml", rounds=1)
    assert again.summary["model_sha256"] == loaded[1].summary["model_sha256"]
