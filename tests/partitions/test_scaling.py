import numpy as np
import pytest

from fedrt import InputError
from fedrt.launcher.prepare import load_job


@pytest.fixture
def sites(tmp_path):
    """Two sites whose meters differ by a factor and a huge offset. One has a constant column."""
    random = np.random.default_rng(0)
    rows = [
        f"{site},{offset + factor * random.normal()},{0.1 if factor == 1 else random.normal()},"
        f"{'ab'[i % 2]},{offset + random.normal()}"
        for site, offset, factor in (("east", 1e9, 1), ("west", 0, 50))
        for i in range(40)
    ]
    (tmp_path / "sites.csv").write_text("\n".join(["client,level,dose,kind,label", *rows]))
    return {"data.path": tmp_path / "sites.csv", "data.scale": "client", "loss": "mse"}


def test_all_of_a_clients_rows_go_by_its_own_training_rows(sites):
    job = load_job([sites | {"partition.validation": 0.25}])
    for client in range(2):
        rows = {own: job.partition.rows(client, own) for own in ("train", "validation", "test")}
        for part in ("inputs", "labels"):
            known = getattr(job.dataset.train, part)[rows["train"], 0]
            for split, own in rows.items():
                raw, scaled = (
                    getattr(getattr(data, "test" if split == "test" else "train"), part)[own, 0]
                    for data in (job.dataset, job.scaled)
                )
                np.testing.assert_allclose(scaled, (raw - known.mean()) / known.std(), atol=1e-5)
    inputs = job.scaled.train.inputs
    np.testing.assert_allclose(inputs[job.partition.rows(0, "train"), 1], 0, atol=1e-12)
    assert set(inputs[:, 2:].flat) == {0, 1}


def test_the_run_trains_and_its_transform_holds_no_statistics(train, sites):
    result = train(rounds=2, model="linear", **sites)
    assert result.transform["target"] == {"scale": "client"}
    assert result.summary["final_loss"] < 5


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"partition": "resample"}, "share rows"),
        ({"data.path": None, "data": "digits"}, "no table"),
    ],
)
def test_it_is_refused_where_it_has_no_meaning(train, sites, settings, message):
    with pytest.raises(InputError, match=message):
        train(**sites | settings)


@pytest.mark.parametrize("name", ["dirichlet", "dirichlet_client", "label_skew", "shards"])
def test_by_default_a_client_is_tested_on_the_mix_that_it_trains_on(name):
    job = load_job([{"partition": name}])

    def counts(split):
        labels, rows = getattr(job.dataset, split).labels, job.partition.rows
        return np.array([np.bincount(labels[rows(own, split)], None, 10) for own in range(10)])

    train, test = counts("train"), counts("test")
    assert np.abs(test - train / train.sum(0) * test.sum(0)).max() < 1


def test_the_digest_follows_the_rows_and_nothing_else():
    def digest(**settings):
        return load_job([{"partition": "dirichlet"} | settings]).partition.digest()

    assert digest() == digest(algorithm="ditto", model="linear")
    keys = {"validation": 0.1, "unlabelled": 5, "local_test": "by_class", "alpha": 0.4}
    others = [digest(**{f"partition.{key}": value}) for key, value in keys.items()]
    others += [digest(seed=1), digest(partition="resample"), digest(partition="resample", seed=1)]
    assert len({digest(), *others}) == 8
