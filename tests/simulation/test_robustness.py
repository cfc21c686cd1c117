import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedrt import FedAvg, InputError, Mean, Sum
from fedrt.simulation.attacks import SignFlip
from tests.support import Vector, constant_clients, final

POINTS = [[0.0, 0.0], [1.0, 0.0], [0.0, 2.0], [1.0, 1.0], [30.0, 40.0]]
FIVE = constant_clients(1, 1, 1, 1, 50) | {"model": lambda: Vector(2)}


class Points(FedAvg):
    async def client(self, device, model):
        return {"update": Mean(model.like(torch.tensor(POINTS[device.id])))}


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ({"name": "median"}, [1, 1]),
        ({"name": "trimmed_mean", "trim": 0.2}, [2 / 3, 1]),
        # The squared distances to the two nearest others add up to 3, 2, 6, 3 and far more.
        ({"name": "krum", "faulty": 0.2}, [1, 0]),
        ({"name": "krum", "keep": 3}, [2 / 3, 1 / 3]),
        ({"name": "clip", "norm": 5}, [(2 + 3) / 5, (3 + 4) / 5]),
    ],
)
def test_rules_by_hand(train, rule, expected):
    assert final(train(algorithm=Points, aggregation=rule, **FIVE)).tolist() == pytest.approx(
        expected
    )


def test_the_geometric_median_has_the_least_total_distance(train):
    from scipy.optimize import minimize

    points = torch.tensor(POINTS).double().numpy()
    best = minimize(lambda x: (((points - x) ** 2).sum(1) ** 0.5).sum(), [0.5, 0.5]).x
    found = final(train(algorithm=Points, aggregation="geometric_median", **FIVE))
    assert found.tolist() == pytest.approx(best, abs=1e-3)


def test_sums_and_numbers_are_made_robust_too(train):
    class Several(FedAvg):
        def server(self, fed):
            fed.record(**fed.ask(self.client, fed.sample()).values)

        async def client(self, device):
            return {"sum": Sum(torch.tensor(POINTS[device.id])), "number": Mean(device.size)}

    (record,) = train(algorithm=Several, aggregation="median", **FIVE).rounds
    assert (record["sum"], record["number"]) == ([5, 5], 1)
    clipping = {"name": "clip", "norm": 0.1}
    assert train(algorithm=Several, aggregation=clipping, **FIVE).rounds[0]["number"] == 1


@pytest.mark.parametrize("rule", ["median", "trimmed_mean", "krum", "geometric_median"])
def test_with_a_fifth_flipping_signs_the_mean_fails_and_a_robust_rule_learns(train, rule):
    settings = {"model": "linear", "rounds": 5, "attack": {"name": "sign_flip", "fraction": 0.2}}
    assert train(**settings).summary["final_accuracy"] < 20
    assert train(aggregation=rule, **settings).summary["final_accuracy"] > 80


@given(st.integers(1, 200), st.sampled_from([0, 0.1, 0.2, 0.5, 1]), st.integers(0, 5))
def test_exactly_the_fraction_is_faulty(clients, fraction, seed):
    attack = SignFlip(fraction=fraction)
    faulty = sum(attack.strikes(client, clients, seed) for client in range(clients))
    assert faulty == round(fraction * clients)


def test_noise_replaces_the_update(train):
    settings = constant_clients(1) | {"model": lambda: Vector(4000)}
    noise = final(train(attack={"name": "noise", "fraction": 1, "std": 3}, **settings))
    assert (noise.mean().item(), noise.std().item()) == pytest.approx((0, 3), abs=0.2)


def test_flipped_labels_teach_the_mirrored_class(train):
    plain, flipped = (
        train(model="linear", rounds=3, attack={"name": "label_flip", "fraction": own}).model()
        for own in (0, 1)
    )
    # Class 9 - y is never y, so what one model learns for a row, the other learns for its mirror.
    first, second = (next(model.parameters()).detach() for model in (plain, flipped))
    assert torch.cosine_similarity(first, second.flip(0)).min() > 0.5
    assert torch.cosine_similarity(first, second).mean() < 0.3


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"algorithm": "cfl"}, "each client's 'update' by itself"),
        ({"algorithm": "fedbuff"}, "one at a time"),
        ({"transfer": "pooled"}, "must see each upload"),
    ],
)
def test_what_cannot_be_made_robust_is_refused(train, settings, complaint):
    with pytest.raises(InputError, match=complaint):
        train(aggregation="median", rounds=1, model="linear", **settings)
