from tests.methods.harness import Run, assert_differ, assert_same
from tests.methods.test_ifca import reference


def test_is_ifca_weighted_by_size():
    run = Run("hypcluster")
    (models, sizes), (uniform, _) = reference(run, 2, True), reference(run, 2, False)
    for found, expected in zip(run.state["models"], models, strict=True):
        assert_same(found, expected)
    largest = sizes[-1].index(max(sizes[-1]))
    assert_differ(run.state["models"][largest], uniform[largest])


def test_two_clusters_send_three_models_and_an_index():
    run = Run("hypcluster", rounds=1)
    model, traffic = 8 * run.initial.size, run.rounds[0]["bytes"]
    assert (traffic["payload_down"], traffic["payload_up"]) == (4 * 2 * model, 4 * (model + 8))
