import copy

import pytest
import torch

from fedrt import InputError
from fedrt.algorithms.fedbn import FedBN
from tests.methods.harness import Run, assert_differ, assert_same, average, make_data, normed


def joined(shared, norm):
    module = copy.deepcopy(shared)
    module[1] = copy.deepcopy(norm)
    return module


@pytest.fixture(scope="module")
def run():
    return Run("fedbn", model=normed, data=make_data([12, 7, 10, 18, 6, 14]), cohort=2, rounds=3)


@pytest.fixture(scope="module")
def reference(run):
    shared, norms = run.start(), {}
    for round, cohort in enumerate(run.cohorts, 1):
        starts = {c: joined(shared, norms.get(c, run.start()[1])) for c in cohort}
        trained = {c: run.sgd(starts[c], run.batches(round, c)) for c in cohort}
        norms |= {client: module[1] for client, module in trained.items()}
        shared = average(list(trained.values()), [run.size(client) for client in cohort])
    assert len(norms) < 6, "some client must come twice, and some never"
    return shared, norms


def test_matches_the_reference(run, reference):
    shared, norms = reference
    for client, norm in norms.items():
        assert_same(run.personal(client), joined(shared, norm))


def test_an_unseen_client_borrows_the_scales_and_measures_its_own_statistics(run, reference):
    shared, norms = reference
    client = min(set(range(6)) - set(norms))
    expected = joined(shared, average(list(norms.values())))
    hidden = shared[0](run.examples(client)[0]).detach()
    expected[1].running_mean, expected[1].running_var = hidden.mean(0), hidden.var(0)
    expected[1].num_batches_tracked = torch.tensor(1)
    assert_same(run.personal(client), expected)


def test_no_batch_norm_entry_travels(run):
    linear = 4 * 5 + 5 + 5 * 3 + 3
    for record in run.rounds:
        assert record["bytes"]["payload_down"] == record["bytes"]["payload_up"] == 2 * linear * 8


def test_is_fedavg_only_without_batch_norm():
    class Unchecked(FedBN):
        def check(self, model):
            pass

    assert_same(Run(Unchecked).model, Run("fedavg").model)
    assert_differ(Run("fedbn", model=normed).model, Run("fedavg", model=normed).model)


def test_refuses_a_model_without_batch_norm():
    with pytest.raises(InputError, match="this model has none"):
        Run("fedbn")
