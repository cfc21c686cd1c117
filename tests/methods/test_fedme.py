from collections import Counter

import pytest

import fedrt
from fedrt.algorithms.fedme import FedMe
from tests.methods.harness import Run, assert_differ, assert_same, average, distance, make_data
from tests.methods.test_fedfomo import validation_loss
from tests.methods.test_fml import NAMED, mutual, plain

DATA = make_data((15, 19, 13, 23, 11))
LOCAL = {"batch_size": 6}


def watch_partners(monkeypatch):
    """Fills with each client's partner, by round and client."""
    partners, visit = {}, FedMe.client

    async def client(self, device, pair):
        (partners[device.round, device.id],) = pair.keys() - {device.id}
        return await visit(self, device, pair)

    monkeypatch.setattr(FedMe, "client", client)
    return partners


def starts(run, names):
    keys = [("server", f"client {c}") if name else ("client", c) for c, name in enumerate(names)]
    return [plain(run.engine.new_model(name, *key)) for name, key in zip(names, keys, strict=True)]


def reference(run, partners, names):
    """Each client's model at the end, and how often one chose its partner's."""
    models, swaps = starts(run, names), 0
    for round, cohort in enumerate(run.cohorts, 1):
        copies, choice = {i: [] for i in cohort}, {}
        for i in cohort:
            j = partners[round, i]
            mine, theirs = mutual(run, (models[i], models[j]), run.batches(round, i), [(1, 1)] * 2)
            copies[i].append(mine)
            copies[j].append(theirs)
            choice[i] = j if validation_loss(run, theirs, i) < validation_loss(run, mine, i) else i
        for i in cohort:
            models[i] = average(copies[choice[i]])
            swaps += choice[i] != i
    return models, swaps


@pytest.mark.parametrize(
    ("options", "names"),
    [({}, [""] * 5), ({"architectures": NAMED, "assignment": "in_turn"}, (NAMED * 3)[:5])],
)
def test_matches_the_reference(monkeypatch, options, names):
    partners = watch_partners(monkeypatch)
    run = Run("fedme", options, data=DATA, rounds=3, cohort=4, local=LOCAL)
    models, swaps = reference(run, partners, names)
    assert 0 < swaps < len(partners)
    assert max(Counter((round, j) for (round, _), j in partners.items()).values()) > 1
    for client in range(5):
        assert_same(run.personal(client), models[client])
    if options:
        assert [run.state["models"][c].architecture for c in range(5)] != names
        last = Counter(NAMED[len(models[c]) == 3] for c in run.cohorts[-1])
        assert run.rounds[-1]["architectures"] == last


@pytest.mark.parametrize("epochs", [None, 7])
def test_clients_select_by_validation_loss_and_start_afresh(monkeypatch, epochs):
    partners = watch_partners(monkeypatch)
    options = {"architectures": NAMED, "selection_epochs": epochs}
    run = Run("fedme", options, data=DATA, local=LOCAL)

    def trial(name, client):
        start = plain(run.engine.new_model(name, "client", client))
        return validation_loss(run, run.sgd(start, run.batches(0, client, epochs)), client)

    names = [min(NAMED, key=lambda name: trial(name, client)) for client in range(5)]
    assert list(run.state["selected"].values()) == names
    assert set(names) == set(NAMED)
    for client, expected in enumerate(reference(run, partners, names)[0]):
        assert_same(run.state["models"][client], expected)


def test_without_learning_a_model_is_the_clients_own_or_its_partners(monkeypatch):
    partners = watch_partners(monkeypatch)
    run = Run("fedme", data=DATA, rounds=1, local={"lr": 0})
    before = starts(run, [""] * 5)
    assert_differ(*before[:2])
    for i, model in run.state["models"].items():
        assert min(distance(model, before[j]) for j in (i, partners[1, i])) < 1e-12


def test_starts_may_be_shared():
    run = Run("fedme", rounds=1, local={"lr": 0}, personal_init="shared")
    assert_same(run.personal(2), run.initial)


def test_a_client_that_was_never_sampled_tunes_the_best_stored_model():
    run = Run("fedme", data=DATA, rounds=1, cohort=3)
    stored = [plain(model) for model in run.state["models"].values()]
    for client in set(range(5)) - set(run.cohorts[0]):
        best = min(stored, key=lambda model: validation_loss(run, model, client))
        assert_same(run.personal(client), run.sgd(best, run.batches(1, client, phase="evaluate")))


def test_five_models_and_a_choice_travel():
    run = Run("fedme", rounds=1)
    model, traffic = 8 * run.initial.size, run.rounds[0]["bytes"]
    assert (traffic["payload_down"], traffic["payload_up"]) == (4 * 3 * model, 4 * (2 * model + 8))


def test_the_number_of_groups_follows_the_schedule_up_to_the_cohort():
    pool = {"partition.unlabelled": 8}
    run = Run("fedme", {"cluster_rounds": [1] * 9}, data=DATA, rounds=1, **pool)
    assert run.rounds[0]["cluster_sizes"] == [1] * 5
    run = Run("fedme", {"cluster_rounds": [2]}, data=DATA, **pool)
    assert [len(record["cluster_sizes"]) for record in run.rounds] == [1, 2]


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"cohort": 1}, "cohort"),
        ({"partition.validation": 0}, "partition.validation"),
        ({"algorithm.cluster_rounds": [50]}, "partition.unlabelled"),
    ],
)
def test_is_refused_where_it_cannot_apply(settings, remedy):
    with pytest.raises(fedrt.InputError, match=remedy):
        Run("fedme", **settings)
