import pytest
from torch.nn import functional

from tests.methods.harness import Run, assert_differ, assert_same, average, mlp, normed


def pick(run, models, client):
    inputs, labels = run.examples(client)
    losses = [functional.cross_entropy(model.eval()(inputs), labels).item() for model in models]
    return losses.index(min(losses))


def starts(run, clusters):
    others = [run.engine.new_model("", "server", f"cluster {j}") for j in range(1, clusters)]
    return [run.start(), *map(run.start, others)]


def reference(run, clusters, by_size):
    """The models at the end, and each round's cluster sizes."""
    models, sizes = starts(run, clusters), []
    for round, cohort in enumerate(run.cohorts, 1):
        picks = {client: pick(run, models, client) for client in cohort}
        groups = [[c for c in cohort if picks[c] == j] for j in range(clusters)]
        for j, members in enumerate(groups):
            if members:
                trained = [run.sgd(models[j], run.batches(round, c)) for c in members]
                models[j] = average(trained, [run.size(c) for c in members] if by_size else None)
        sizes.append([len(members) for members in groups])
    return models, sizes


@pytest.mark.parametrize("model", [mlp, normed])
def test_matches_the_reference(model):
    run = Run("ifca", {"clusters": 3}, model=model, rounds=3, cohort=3, local={"batch_size": 5})
    models, sizes = reference(run, 3, by_size=False)
    assert [record["cluster_sizes"] for record in run.rounds] == sizes
    # Unlike FedAvg, more than one model trains.
    assert any(max(own) < 3 for own in sizes)
    for found, expected in zip(run.state["models"], models, strict=True):
        assert_same(found, expected)
    for client in range(4):
        assert_same(run.personal(client), models[pick(run, models, client)])


def test_one_cluster_is_fedavg():
    run, fedavg = Run("ifca", {"clusters": 1}), Run("fedavg", {"weights": "uniform"})
    assert_same(run.state["models"][0], fedavg.model)


def test_a_model_that_nobody_picked_keeps_its_bits():
    run = Run("ifca", {"clusters": 3}, rounds=1, cohort=1)
    sizes = run.rounds[0]["cluster_sizes"]
    for size, found, start in zip(sizes, run.state["models"], starts(run, 3), strict=True):
        untouched = all(t.equal(start.state_dict()[n]) for n, t in found.state_dict().items())
        assert untouched == (size == 0)
    assert_differ(*starts(run, 3)[1:])


def test_a_newcomer_picks_a_cluster_or_starts_untrained():
    late = {"eval.newcomers": 0.25, "eval.newcomer_epochs": 0}
    run = Run("ifca", **late)
    models, _ = reference(run, 2, by_size=False)
    assert_same(run.personal(3), models[pick(run, models, 3)])
    assert_differ(run.personal(3), run.initial)
    assert_same(Run("ifca", {"newcomer_start": "untrained"}, **late).personal(3), run.initial)
