"""Raw rows reach the model as the test set did."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_digits
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

import fedrt
from fedrt import InputError

RELEASED = Path(__file__).parents[1] / "runtime" / "formats" / "v1"
QUICK = {"rounds": 1, "model": "linear", "workers": 0, "quiet": True, "engine": "sequential"}
HEADER = ["id", "client", "Age", "dose", "ward", "colour", "label"]
ROW = {"Age": 50, "dose": 1.5, "ward": 1, "colour": "red"}


def visits(count, seed):
    random = np.random.default_rng(seed)
    return [
        [
            f"p{seed}-{i}",
            "AB"[i % 2],
            "?" if i % 7 == 3 else str(random.integers(20, 40) + 40 * (i % 2)),
            f"{random.random():.2f}",
            f"{i % 3}.0",
            ["red", "Dark Blue", "NA", "red"][i % 4],
            str(100 * (i % 2) + round(random.random(), 2)),
        ]
        for i in range(count)
    ]


def write(path, rows, header=HEADER, mark=","):
    path.write_text("".join(mark.join(row) + "\n" for row in [header, *rows] if row))
    return path


def on_visits(folder, header=HEADER, **settings):
    data = {"path": write(folder / "a.csv", visits(40, 0), header), "categorical": "ward"}
    data["test_path"] = write(folder / "b.csv", visits(12, 1), header)
    return fedrt.run(**QUICK | settings, data=data, out=folder / "run")


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """A regression whose data is gone, and its outputs on the test rows."""
    folder = tmp_path_factory.mktemp("table")
    outputs = on_visits(folder).predictions().outputs
    for path in folder.glob("*.csv"):
        path.unlink()
    return fedrt.load(folder / "run"), outputs


@pytest.fixture
def frame(tmp_path):
    return pd.read_csv(write(tmp_path / "new.csv", visits(12, 1)), na_values="?")


def close(found, expected):
    assert_close(found, expected, rtol=1e-5, atol=1e-4)


def test_a_row_is_filled_scaled_and_encoded_as_by_hand(table):
    result, _ = table
    age, dose, *_ = result.transform["columns"]
    numbers = [(age["fill"] - age["mean"]) / age["std"], (1.5 - dose["mean"]) / dose["std"]]
    output = result.model()(torch.tensor([[*numbers, 0, 1, 0, 0, 1]])).detach().double()
    target = result.transform["target"]
    close(result.predict(ROW | {"Age": None}), output * target["std"] + target["mean"])


FORMS = {
    "frame": lambda frame: frame,
    "shuffled and shouted": lambda frame: frame.iloc[:, ::-1].rename(columns=str.upper),
    "nullable": lambda frame: frame.convert_dtypes(),
    "records": lambda frame: frame.to_dict("records"),
    "columns": lambda frame: frame.to_dict("list"),
    "lists": lambda frame: frame.iloc[:, 2:6].to_numpy().tolist(),
    "array": lambda frame: frame.iloc[:, 2:6].to_numpy(),
    "text": lambda frame: [dict(zip(HEADER, row, strict=True)) for row in visits(12, 1)],
    "respelt": lambda frame: frame.replace({"Dark Blue": " dark_blue"}),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_test_rows_give_the_test_outputs(table, frame, form):
    close(table[0].predict(FORMS[form](frame)), table[1])


def test_one_row_needs_no_list(table, frame):
    for row in (frame.iloc[3], frame.iloc[3].to_dict()):
        close(table[0].predict(row), table[1][3:4])


@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx"])
def test_a_file_needs_no_label(table, frame, tmp_path, suffix):
    path, rows = tmp_path / f"rows.{suffix}", frame[["colour", "ward", "dose", "Age"]]
    if suffix == "csv":
        rows.to_csv(path, sep=";", decimal=",", encoding="utf-16")
    else:
        (rows.to_parquet if suffix == "parquet" else rows.to_excel)(path, index=False)
    close(table[0].predict(str(path)), table[1])


def test_an_unseen_category_is_zeros_with_a_warning(table, tmp_path):
    path = write(tmp_path / "one.csv", [["50", "1.5", "1", "average"]], list(ROW))
    with pytest.warns(UserWarning, match="'colour'.*'average'"):
        close(table[0].predict(path), table[0].predict(ROW | {"colour": "?"}))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ({"Age": 1, "ward": 1, "colour": "red"}, "needs the column 'dose'"),
        ([ROW, {"Age": 1}], "index 1 has no 'dose'"),
        ([ROW, ROW | {"Age": "old"}], "index 1, has no usable value in column 'Age' \\('old'"),
        (ROW | {"dose": np.inf}, "column 'dose'"),
        (ROW | {"dose": "1,500"}, "may mean 1500 or 1.5"),
        (ROW | {"dose": [1, 2]}, "one value for each column"),
        ([[50, 1.5, 1, "red", 0]], "5 values and no names"),
        ([50, 1.5, 1, "red"], "list of rows"),
        ([], "no rows"),
        ("nowhere.csv", "no file"),
    ],
)
def test_what_cannot_be_used_is_named(table, rows, message):
    with pytest.raises(InputError, match=message):
        table[0].predict(rows)


def test_an_empty_line_among_mere_features_is_not_dropped(table, tmp_path):
    rows = [["50", "1", "1", "red"], [""] * 4, ["50", "1", "1", "red"]]
    with pytest.raises(InputError, match="line 3, is empty"):
        table[0].predict(write(tmp_path / "rows.csv", rows, list(ROW)))


def test_files_without_a_header_and_runs_without_gaps(tmp_path):
    result = on_visits(tmp_path, [], **{"data.columns": HEADER, "data.missing": "drop"})
    whole = [row for row in visits(12, 1) if not {"?", "NA"} & set(row)]
    for rows in (whole, [row[:-1] for row in whole]):
        close(result.predict(write(tmp_path / "new.csv", rows, [])), result.predictions().outputs)
        close(result.predict(rows), result.predictions().outputs)
    with pytest.raises(InputError, match=r"line 4, .* 'Age' .* without gaps"):
        result.predict(tmp_path / "b.csv")
    with pytest.raises(InputError, match="line 1, may be a title or a row"):
        result.predict(write(tmp_path / "new.csv", [["p1"] + [""] * 6, *whole], []))


@pytest.mark.parametrize("algorithm", ["local", "ditto"])
def test_a_client_has_its_own_model_and_statistics(tmp_path, frame, algorithm):
    blind = {"data.scale": "client", "data.text": "hashed"}
    result = on_visits(tmp_path, algorithm=algorithm, **blind)
    rows = [dict(zip(HEADER, row, strict=True)) for row in visits(12, 1)[1::2]]
    expected = result.predictions("B")
    close(expected.labels[:, 0], torch.tensor(frame["label"].to_numpy()[1::2]))
    # One row has no statistics of its own.
    close(result.predict(rows[1], "B"), expected.outputs[1:2])
    close(result.predict(rows, 1), expected.outputs)
    assert (expected.outputs - 100.5).abs().max() < 5
    with pytest.raises(InputError, match="client"):
        result.predict(rows)
    with pytest.warns(UserWarning, match="'ward' is hashed"):
        result.predict(ROW, "B")


@pytest.mark.parametrize("words", ["listed", "hashed", "glove"])
def test_sentences(tmp_path, words):
    lines = [[f'"A {word}, ﬁne ﬁlm {i}"', word] for i in range(6) for word in ("good", "bad")]
    path = write(tmp_path / "reviews.csv", lines, ["review", "label"])
    (tmp_path / "glove.txt").write_text("a 1 2\ngood 3 4\nbad 0 1\nfine 5 5\n")
    data = {"glove": tmp_path / "glove.txt"} if words == "glove" else {"text": words}
    data |= {"path": path, "test_path": shutil.copy(path, tmp_path / "again.csv")}
    settings = QUICK | {"model": "sent_lstm", "clients": 2, "local.steps": 1}
    expected = fedrt.run(**settings, data=data, out=tmp_path / "run").predictions().outputs
    path.unlink()
    (tmp_path / "glove.txt").unlink()
    result, frame = fedrt.load(tmp_path / "run"), pd.read_csv(tmp_path / "again.csv")
    alone = write(tmp_path / "alone.csv", [line[:1] for line in lines], ["review"])
    for rows in (frame, frame["review"], str(tmp_path / "again.csv"), alone):
        close(result.predict(rows), expected)
    close(result.predict(frame["review"][1]), expected[1:2])


def test_images_as_arrays_objects_and_files(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (8, 6, 5, 3), np.uint8)
    labels = np.arange(8) % 2
    np.savez(tmp_path / "a.npz", x_train=pixels, y_train=labels, x_test=pixels, y_test=labels)
    data = {"path": tmp_path / "a.npz", "mean": [0.1, 0.5, 0.9], "std": 0.25}
    expected = fedrt.run(**QUICK, data=data, clients=2, out=tmp_path / "run").predictions().outputs
    (tmp_path / "a.npz").unlink()
    result, pictures = fedrt.load(tmp_path / "run"), list(map(Image.fromarray, pixels))
    for rows in (pixels, pixels.tolist(), torch.tensor(pixels).permute(0, 3, 1, 2), pictures):
        close(result.predict(rows), expected)
    pictures[2].save(tmp_path / "one.png")
    close(result.predict(tmp_path / "one.png"), expected[2:3])
    for rows, message in ((pixels / 255, "from 0 to 255"), (pixels[0], "even for one")):
        with pytest.raises(InputError, match=message):
            result.predict(rows)


def test_image_files_are_resized_and_scaled_from_their_bits(train, tmp_path):
    random, paths = np.random.default_rng(0), []
    for split in ("train", "test"):
        paths = [tmp_path / "scans" / split / kind / f"{i}.png" for kind in "ab" for i in (0, 1)]
        for side, path in enumerate(paths, 5):
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(random.integers(0, 4096, (side, 7), np.uint16)).save(path)
    result = train(**QUICK, data={"path": tmp_path / "scans", "size": 4}, clients=2)
    close(result.predict(paths), result.predictions().outputs)


@pytest.mark.parametrize("inputs", [torch.randn(8, 4, 4, 3), torch.arange(24).view(8, 3)])
def test_tensors_from_python_are_taken_as_they_are(train, inputs):
    examples = torch.utils.data.TensorDataset(inputs, torch.arange(8) % 2)
    model = "linear" if inputs.is_floating_point() else "sent_lstm"
    result = train(**QUICK | {"model": model}, data=(examples, examples), clients=2)
    close(result.predict(inputs), result.predictions().outputs)
    with pytest.raises(InputError, match=r"bytes|no token id"):
        result.predict(inputs.abs().byte() + 100)


class Two(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.words = torch.nn.Linear(3, 2), torch.nn.Embedding(8, 2)

    def forward(self, x, word):
        return {"logits": self.layer(x) * self.words(word)}


@pytest.mark.parametrize("by_name", [False, True])
def test_several_inputs_as_examples_or_as_a_batch(train, by_name):
    x, word = torch.randn(8, 3), torch.arange(8)
    batch, rows = (x, word), list(zip(x, word, strict=True))
    if by_name:
        batch, rows = {"word": word, "x": x}, [{"x": a, "word": b} for a, b in rows]
    examples = [(row, index % 2) for index, row in enumerate(rows)]
    result = train(
        **QUICK | {"model": Two}, data=(examples, examples), clients=2, algorithm="fedem"
    )
    for given in (rows, batch):
        close(result.predict(given, 1), result.personal_model(1)(x, word).detach())
    with pytest.raises(InputError, match=r"input (1|'word') are missing"):
        result.predict({"x": x} if by_name else (x,), 1)


def test_raw_examples_go_through_the_collator(train):
    def padded(examples):
        words = pad_sequence([own["words"] + 1 for own in examples], batch_first=True)
        return words, torch.tensor([own.get("label", 0) for own in examples])

    examples = [{"words": torch.arange(1 + index % 3), "label": index % 2} for index in range(8)]
    model = torch.nn.EmbeddingBag(50, 2)
    data = {"name": (examples, examples), "collate_fn": padded}
    result = train(**QUICK | {"model": model}, data=data, clients=2)
    found = result.predict([{"words": torch.tensor([4])}, {"words": torch.tensor([40, 2])}])
    close(found, result.model()(torch.tensor([[5, 0], [41, 3]])).detach())


def test_a_users_model_takes_tokens_that_training_lacked(train):
    data = torch.arange(24).view(8, 3), torch.arange(8) % 2
    result = train(**QUICK | {"model": torch.nn.EmbeddingBag(50, 2)}, data=data, clients=2)
    close(result.predict([[49, 49, 49]]), result.model().weight[49:].detach())


def test_a_lazy_dataset(train):
    pixels = torch.randint(256, (8, 5, 5, 3), dtype=torch.uint8)
    examples = [(Image.fromarray(own.numpy()), index % 2) for index, own in enumerate(pixels)]
    result = train(**QUICK, data=(examples, examples), clients=2, **{"data.lazy": True})
    close(result.predict([image for image, _ in examples]), result.predictions().outputs)


def test_a_released_run():
    result, images = fedrt.load(RELEASED), load_digits().images[:200]
    inputs = torch.tensor((images[:, None] / 16 - 0.3) / 0.38).float()
    close(result.predict(images / 16), result.model()(inputs).detach())
    with pytest.raises(InputError, match="from 0 to 1"):
        result.predict(images)
