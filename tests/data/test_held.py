"""The forms in which people hold data, against a plain loop or the same data in another form."""

from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data
from torch.utils.data import DataLoader, Subset, TensorDataset

import fedrt
from fedrt.base.errors import InputError
from fedrt.data import choose
from fedrt.data.targets import Wanted
from fedrt.studies.grid import Grid
from fedrt.studies.plan import plan

RANDOM = torch.Generator().manual_seed(0)
X, Z = torch.randn(24, 4, generator=RANDOM), torch.randn(24, 2, generator=RANDOM)
Y, SHARES = torch.arange(24) % 3, (range(5), range(5, 13), range(13, 24))
IDS = [torch.randint(1, 9, (2 + i % 5,), generator=RANDOM) for i in range(24)]
ENGINES = pytest.mark.parametrize("engine", ["stacked", "sequential"])
LOCAL = {"epochs": 2, "batch_size": 100, "lr": 0.3}


class Two(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(4, 3), nn.Linear(2, 3)

    def forward(self, x, z):
        return SimpleNamespace(logits=self.first(x) * self.second(z).tanh())


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.out = nn.Embedding(9, 5), nn.Linear(5, 9)

    def forward(self, input_ids):
        # Padding moves this mean, so a batch must be padded exactly as the collator does it.
        words = self.words(input_ids)
        return {"logits": self.out(words + words.mean(1, keepdim=True))}


class Lengths(Tagger):
    def forward(self, ids, lengths):
        return self.out(self.words(ids).sum(1) / lengths[:, None])


def fedavg(make, loss_of):
    """One round of two steps on each client's whole data."""
    total = 0
    for rows in SHARES:
        model = make()
        optimizer = torch.optim.SGD(model.parameters(), 0.3)
        for _ in range(2):
            optimizer.zero_grad()
            loss_of(model, list(rows)).backward()
            optimizer.step()
        total = total + flat(model) * len(rows) / 24
    return total


def flat(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def by_client(examples):
    shares = ([examples[row] for row in rows] for rows in SHARES)
    return [(own, own[:3]) for own in shares]


def read(found, clients=None, forward=None, **options):
    source = choose(found)(name=found, **options)
    return source.open(0, clients, forward and (lambda: forward))(Wanted())


SEVERAL = {
    "dicts": [{"idx": i, "z": Z[i], "text": "a", "x": X[i], "label": Y[i]} for i in range(24)],
    "flat": list(zip(X, Z, Y, strict=True)),
    "nested": [((x, z), y) for x, z, y in zip(X, Z, Y, strict=True)],
}


@ENGINES
@pytest.mark.parametrize("form", SEVERAL)
def test_several_inputs_train_as_in_a_plain_loop(train, form, engine):
    held = by_client(SEVERAL[form])
    result = train(model=Two, data=held, rounds=1, local=LOCAL, engine=engine)
    expected = fedavg(Two, lambda m, r: functional.cross_entropy(m(X[r], Z[r]).logits, Y[r]))
    torch.testing.assert_close(flat(result.model()), expected)
    notes = " ".join(result.summary["notes"])
    assert "sequential engine" not in notes
    assert ("does not take them: idx, text" in notes) == (form == "dicts")


def test_a_methods_own_loop_calls_the_module_with_any_inputs(train):
    class Own(fedrt.FedAvg):
        async def client(self, device, model):
            module = device.module(model)
            for inputs, labels in (*device.batches(), device.examples()):
                assert module(inputs).shape == (len(labels), 3)
            return await super().client(device, model)

    train(algorithm=Own, model=Two, data=by_client(SEVERAL["dicts"]), rounds=1)


def pad_tokens(examples):
    return {
        key: pad_sequence([own[key] for own in examples], True, -100 if key == "labels" else 0)
        for key in examples[0]
    }


@pytest.mark.parametrize("shift", [0, 1], ids=["tags", "next tokens"])
def test_ragged_labels_are_padded_by_the_collator(train, shift):
    rows = [{"input_ids": own, "labels": own if shift else own % 3} for own in IDS]

    def loss_of(model, chosen):
        batch = pad_tokens([rows[row] for row in chosen])
        logits = model(batch["input_ids"])["logits"]
        logits = logits[:, : logits.shape[1] - shift]
        return functional.cross_entropy(logits.flatten(0, 1), batch["labels"][:, shift:].flatten())

    held = by_client([own | {"text": "no tensor"} for own in rows])
    result = train(
        model=Tagger, data={"name": held, "collate_fn": pad_tokens}, rounds=1, local=LOCAL
    )
    assert result.summary["task"] == "positions"
    torch.testing.assert_close(flat(result.model()), fedavg(Tagger, loss_of))


def with_lengths(examples):
    ids, labels = zip(*examples, strict=True)
    return pad_sequence(ids, True), torch.stack(labels), torch.tensor(list(map(len, ids)))


def test_a_loaders_collator_may_put_lengths_after_the_label(train):
    def loss_of(model, rows):
        ids, labels, lengths = with_lengths([(IDS[row], Y[row]) for row in rows])
        return functional.cross_entropy(model(ids, lengths), labels)

    loaders = [
        tuple(DataLoader(own, collate_fn=with_lengths) for own in pair)
        for pair in by_client(list(zip(IDS, Y, strict=True)))
    ]
    result = train(model=Lengths, data=loaders, rounds=1, local=LOCAL)
    torch.testing.assert_close(flat(result.model()), fedavg(Lengths, loss_of))


def test_a_collator_that_sorts_is_refused():
    def by_length(examples):
        return with_lengths(sorted(examples, key=lambda own: len(own[0])))[:2]

    with pytest.raises(InputError, match="reorders the examples"):
        read(list(zip(IDS, Y, strict=True)), collate_fn=by_length)


def test_the_third_field_is_a_client_unless_the_model_needs_it():
    rows = list(zip(X, Y, torch.arange(24) // 12, strict=True))
    assert read(rows, forward=lambda x, verbose=False: 0).client_names == ("0", "1")
    assert read(rows, forward=lambda x, mask=None: 0).client_names == ("0", "1")
    dataset = read(rows, forward=lambda x, age: 0)
    assert (dataset.client_names, dataset.classes) == ((), 2)
    assert read(list(zip(X, X > 0, Y, strict=True)), forward=lambda x, mask=None: 0).classes == 3
    with pytest.raises(InputError, match="the label or the model's 'lengths'"):
        read(rows, forward=lambda x, lengths=None: 0)
    with pytest.raises(InputError, match="the label or the model's 'z'"):
        read(SEVERAL["flat"], forward=lambda x, z=None: 0)


def test_one_input_of_a_dict_is_stored_like_any_other():
    rows = [{"img": X[i], "idx": i, "grade": Y[i], "site": "ab"[i % 2]} for i in range(24)]
    dataset = read((rows, rows), label="grade", client="site")
    assert np.array_equal(dataset.train.inputs, X)
    assert (dataset.train.labels.tolist(), dataset.client_names) == (Y.tolist(), ("a", "b"))


WHOLE = TensorDataset(X, Y)
PAIRS = [(Subset(WHOLE, rows[1:]), Subset(WHOLE, rows[:1])) for rows in SHARES]
CLIENTS = {
    "list": PAIRS,
    "dict": dict(enumerate(PAIRS)),
    "loaders": [
        tuple(DataLoader(WHOLE, sampler=data.SubsetRandomSampler(own.indices)) for own in pair)
        for pair in PAIRS
    ],
    "splits": tuple(map(list, zip(*PAIRS, strict=True))),
    "arrays": [tuple(own[:] for own in pair) for pair in PAIRS],
    "function": lambda partition_id: PAIRS[partition_id],
    "counted": lambda partition_id, num_partitions: PAIRS[partition_id - num_partitions],
    "count with a default": lambda cid, num_clients=10: PAIRS[cid - num_clients],
}


@pytest.mark.parametrize("form", CLIENTS)
def test_clients_keep_their_own_rows(form):
    dataset = read(CLIENTS[form], clients=3)
    assert np.array_equal(dataset.test.inputs, X[[0, 5, 13]])
    assert np.array_equal(dataset.train.inputs, np.delete(X.numpy(), [0, 5, 13], 0))
    assert dataset.train.owners.tolist() == [0] * 4 + [1] * 7 + [2] * 10
    assert dataset.test.owners.tolist() == [0, 1, 2]


def test_two_datasets_are_splits_and_two_pairs_are_clients():
    assert read([WHOLE, WHOLE]).client_names == ()
    assert read(PAIRS[:2]).client_names == ("0", "1")
    assert read({"a": WHOLE, "b": WHOLE}).client_names == ("a", "b")
    assert read({"c": WHOLE, "d": WHOLE}).client_names == ("c", "d")
    assert len(read(list(PAIRS[2]), clients=2).test) == 1
    with pytest.raises(InputError, match="two splits or two clients"):
        read([WHOLE, WHOLE], clients=2)


def test_as_many_pairs_of_arrays_as_clients_are_clients():
    assert len(read([(X[:6], Y[:6])] * 20, clients=20).client_names) == 20


def test_a_client_may_be_a_mapping_of_arrays():
    sites = [{"x": X[rows], "y": Y[rows]} for rows in SHARES]
    for given in (sites, lambda cid: sites[cid]):
        dataset = read(given, clients=3)
        owners = np.concatenate([dataset.train.owners, dataset.test.owners])
        assert (dataset.shape, np.bincount(owners).tolist()) == ((4,), [5, 8, 11])


def test_an_empty_client_keeps_its_number(train):
    def load(cid):
        return Subset(WHOLE, [] if cid == 1 else range(10))

    result = train(data=load, clients=3, rounds=1)
    assert [row["train_size"] for row in result.clients] == [8, 0, 8]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (DataLoader(WHOLE, sampler=data.WeightedRandomSampler([1] * 24, 24)), "WeightedRandom"),
        (DataLoader(WHOLE, sampler=data.RandomSampler(WHOLE, replacement=True)), "RandomSampler"),
        (DataLoader(WHOLE, sampler=data.RandomSampler(WHOLE, num_samples=5)), "RandomSampler"),
        (DataLoader(WHOLE, batch_sampler=[[0, 1], [2]]), "samples by a list"),
        ((WHOLE, WHOLE, WHOLE), "splits or clients"),
        (lambda partition_id: WHOLE, "Set clients=N"),
        (SEVERAL["dicts"], "the model takes one input"),
        ([{"x": x} for x in X], "Set data.label"),
        (list(zip(IDS, Y, strict=True)), "give data.collate_fn"),
        ({"training": WHOLE, "testing": WHOLE}, "splits or clients"),
        ({"a": WHOLE, "b": WHOLE, "test": WHOLE}, "splits or clients"),
        ([(WHOLE, WHOLE, WHOLE)] * 3, "3 datasets for client 0"),
        (lambda partition_id=0: WHOLE, "one client or for each"),
        (TensorDataset(X, Y, Y / 2), "holds fractions"),
        (list(map(namedtuple("Row", "x site label"), X, Y, Y)), "'site' would be the label"),
    ],
    ids=range(15),
)
def test_what_cannot_be_followed_is_refused(given, message):
    with pytest.raises(InputError, match=message):
        read(given)


def test_only_a_count_of_clients_is_given_their_number():
    with pytest.raises(InputError, match="needs cid, num_workers"):
        read(lambda cid, num_workers: WHOLE, clients=3)


def test_options_that_are_not_set_leave_the_name_of_a_released_sweeps_run(tmp_path):
    axes = {"data": ["digits"], "model": ["linear"], "clients": [3], "rounds": [1]}
    (point,) = plan(Grid.of(None, axes), tmp_path).points
    assert point.digest() == "013f391994"


def test_arrays_are_told_from_options(train, tmp_path):
    arrays = {"x": X.numpy(), "y": Y.numpy()}
    assert sum(row["train_size"] for row in train(data=arrays, rounds=1).clients) == 18
    with pytest.raises(InputError, match=r"data\.path"):
        train(data={"pth": "table.csv"})


def test_frames_are_read_as_their_file_is(load, train, tmp_path):
    pandas = pytest.importorskip("pandas")
    columns = {"age": X[:, 0].double(), "kind": ["u", "v", None] * 8, "site": ["a", "b"] * 12}
    frame = pandas.DataFrame(columns | {"dose": [1, 2, "?", 4] * 6, "label": Y})
    frame.to_csv(tmp_path / "table.csv", index=False)
    frame["kind"] = frame["kind"].astype("category")
    ours, theirs = read(frame, client="site"), load(tmp_path / "table.csv", client="site")
    assert ours.fingerprint == theirs.fingerprint
    assert ours.transform["columns"] == theirs.transform["columns"]
    sites = {name: own.drop(columns="site") for name, own in frame.groupby("site")}
    assert read(sites).client_names == ("a", "b")
    assert len(read((frame[:18], frame[18:])).test) == 6
    train(data=frame, rounds=1).model()


def test_the_types_and_the_index_of_a_frame_hold_in_training_and_predicting(train):
    pandas = pytest.importorskip("pandas")
    columns = {
        "ward": pandas.Categorical([7, 9, None] * 8),
        "age": pandas.cut([30, 70] * 12, [0, 50, 100]),
        "stay": pandas.to_timedelta([1, 3] * 12, unit="min"),
        "label": pandas.Categorical(Y.tolist()),
    }
    frame = pandas.DataFrame(columns, pandas.Index(["F", "M"] * 12, name="sex"))
    result = train(data=(frame, frame), rounds=1, clients=2)
    sex, ward, age, stay = result.transform["columns"]
    assert (sex["categories"], ward["categories"]) == (["F", "M"], ["7", "9"])
    assert (age["categories"], stay["mean"]) == (["(0, 50]", "(50, 100]"], 120)
    assert result.transform["classes"] == [0, 1, 2]
    torch.testing.assert_close(result.predict(frame), result.predictions().outputs)
    with pytest.raises(InputError, match="Put the labels in their table"):
        read((frame.drop(columns="label"), frame["label"]))


def test_sites_may_write_whole_codes_with_or_without_a_point(load, tmp_path):
    for site, codes in (("a", ["1.0", "10.0"]), ("b", ["1", "10"])):
        (tmp_path / f"{site}.csv").write_text("cp,label\n" + "{},0\n{},1\n".format(*codes) * 5)
    dataset = load(tmp_path, categorical="cp")
    assert dataset.transform["columns"][0]["categories"] == ["1", "10"]
    assert np.array_equal(dataset.train.inputs, np.eye(2)[dataset.train.labels])


def test_a_model_with_a_tokenizer_of_its_own_gets_no_words_of_ours(train):
    class Masked(Tagger):
        def forward(self, input_ids, attention_mask=None):
            return self.out(self.words(input_ids).sum(1))

    with pytest.raises(InputError, match="its tokenizer's ids"):
        train(model=Masked, data={"x": ["a good film", "a bad film"] * 12, "y": [0, 1] * 12})


def test_hugging_face_datasets():
    datasets = pytest.importorskip("datasets")

    def made(**columns):
        whole = datasets.Dataset.from_dict(columns | {"label": Y.tolist()})
        whole = whole.cast_column("label", datasets.ClassLabel(names=["z", "y", "x"]))
        hidden = datasets.Dataset.from_dict(whole[:4] | {"label": [-1] * 4}, whole.features)
        return datasets.DatasetDict(train=whole, validation=whole.select(range(6)), test=hidden)

    table = read(made(age=X[:, 0].tolist(), dose=X[:, 1].tolist()))
    assert (table.shape, table.test.labels.tolist()) == ((2,), [0, 1, 2, 0, 1, 2])
    assert "stand for: z, y, x" in " ".join(table.notes)
    binary = read(made(age=X[:, 0].tolist()), positive="x")
    assert binary.test.labels.tolist() == [0, 0, 1, 0, 0, 1]

    vectors = made(x=X.tolist(), z=Z.tolist(), text=["a"] * 24)
    inputs, labels = read(vectors, forward=Two().forward).test.inputs.read(np.array([4]))
    assert (inputs["z"].tolist(), labels.tolist()) == (Z[4:5].tolist(), [1])
    doubled = vectors.with_transform(lambda b: {"x": 2 * torch.tensor(b["x"]), "y": b["label"]})
    assert np.array_equal(read(doubled).train.inputs, 2 * X)
