import numpy as np
import pytest
import torch

from fedrt import FedAvg, InputError, Mean
from tests.support import Vector, constant_clients, final

dp_accounting = pytest.importorskip("dp_accounting")


def epsilon(rate, noise, rounds, delta):
    event = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(noise))
    return dp_accounting.rdp.RdpAccountant().compose(event, rounds).get_epsilon(delta)


class Constant(FedAvg):
    """Client i uploads a vector of norm i + 1. The server shows each step, and takes none."""

    def server(self, fed):
        update = fed.ask(self.client, fed.sample(), model=fed.model)["update"]
        fed.record(step=update.flat)

    async def client(self, device, model):
        return {"update": Mean(model.zeros() + (device.id + 1) / model.size**0.5)}


@pytest.mark.parametrize("transfer", ["per_client", "pooled"])
def test_updates_are_clipped_count_alike_and_divide_by_the_expected_cohort(train, transfer):
    privacy = {"name": "gaussian", "clip": 2.5, "noise_multiplier": 0}
    settings = constant_clients(9, 1, 1, 1) | {"rounds": 30, "cohort": 2, "transfer": transfer}
    result = train(algorithm=Constant, privacy=privacy, **settings)
    for record in result.rounds:
        expected = sum(min(client + 1, 2.5) for client in record["clients"]) / 2
        assert record["step"] == [pytest.approx(expected)]
    assert result.summary["epsilon"] is None


def test_every_coordinate_shows_the_stated_noise_even_in_an_empty_round(train):
    privacy = {"name": "gaussian", "clip": 0.5, "noise_multiplier": 3, "seed": 0}
    settings = constant_clients(*[1] * 8) | {
        "model": lambda: Vector(16),
        "rounds": 300,
        "cohort": 2,
    }
    result = train(algorithm=Constant, privacy=privacy, eval={"every": 0}, **settings)
    counts = np.array([len(record["clients"]) for record in result.rounds])
    noise = np.array([record["step"] for record in result.rounds]) - counts[:, None] * 0.125 / 2
    # 300 draws give a standard deviation to within 4%, and 4,800 to within 1%.
    assert noise.std(0) == pytest.approx(np.full(16, 3 * 0.5 / 2), rel=0.17)
    assert (noise.mean(), noise.std()) == pytest.approx((0, 0.75), abs=0.035)
    assert noise[counts == 0].std() == pytest.approx(0.75, rel=0.15)
    assert np.abs(np.corrcoef(noise.T) - np.eye(16)).max() < 0.25
    # Poisson sampling: the count is Binomial(8, 0.25).
    assert (counts.mean(), counts.var()) == pytest.approx((2, 1.5), abs=0.35)
    assert result.summary["epsilon"] == pytest.approx(epsilon(0.25, 3, 300, 1e-5))


def test_a_target_epsilon_sets_the_noise_and_is_pinned(train):
    privacy = {"name": "gaussian", "epsilon": 2, "delta": 1e-3, "seed": 4}
    result = train(privacy=privacy, **constant_clients(1, 1) | {"rounds": 3})
    noise = result.config["privacy"]["noise_multiplier"]
    assert 1.99 < epsilon(1, noise, 3, 1e-3) == result.summary["epsilon"] <= 2
    again = train(result.folder / "config.toml", **constant_clients(1, 1) | {"rounds": 3})
    assert torch.equal(final(again), final(result))


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"algorithm": "scaffold"}, "upload update, drift"),
        ({"algorithm": "ifca"}, "do not all download one model"),
        ({"algorithm": "pacfl"}, "outside the round's one sample"),
        ({"algorithm": "feddf"}, "not a Mean"),
        ({"algorithm": "fedme"}, "upload models"),
        ({"algorithm": "centralized"}, "reads the clients' data"),
        ({"algorithm": "fedbuff"}, "its own sampling"),
        ({"aggregation": "median"}, "sized for a sum"),
        ({"model": "mlp_bn"}, "GroupNorm"),
    ],
)
def test_anything_unprotected_is_refused(train, settings, complaint):
    with pytest.raises(InputError, match=complaint):
        train(privacy={"name": "gaussian", "noise_multiplier": 1}, rounds=1, **settings)
