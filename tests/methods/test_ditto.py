import copy

import pytest
from torch.nn import functional

from tests.methods.harness import Run, assert_differ, assert_same, make_data, normed


def pulled_sgd(run, start, anchor, batches, lam, term="inside", buffers="own", **_):
    module, anchor = copy.deepcopy(start), anchor.state_dict()
    optimizer = run.optimizer(module.parameters())
    for inputs, labels in batches:
        optimizer.zero_grad()
        functional.cross_entropy(module(inputs), labels).backward()
        for name, parameter in module.named_parameters() if term == "inside" else []:
            parameter.grad += lam * (parameter.data - anchor[name])
        optimizer.step()
        for name, tensor in module.state_dict().items():
            pulled = buffers == "as_parameters" if "running" in name else term == "outside"
            if pulled and tensor.is_floating_point():
                tensor -= run.local.lr * lam * (tensor - anchor[name])
    return module


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"term": "outside", "personal_epochs": 1},
        {"term": "outside", "buffers": "as_parameters"},
    ],
)
def test_matches_the_reference(options):
    run = Run("ditto", {"lam": 0.6} | options, model=normed, cohort=3)
    model, personal = run.start(), {}
    for round, cohort in enumerate(run.cohorts, 1):
        for client in cohort:
            mine = personal.get(client, run.start())
            batches = run.batches(round, client, options.get("personal_epochs"))
            personal[client] = pulled_sgd(run, mine, model, batches, 0.6, **options)
        model = run.fedavg(model, round)
    assert_same(run.model.parameters, model)
    for client, module in personal.items():
        mine = run.states[client]["personal"]
        assert_same(mine.where(lambda entry: entry.dtype.is_floating_point), module)
        assert_same(run.personal(client), mine)


def test_the_global_model_is_fedavgs_and_the_personal_one_is_not():
    ditto, fedavg = Run("ditto"), Run("fedavg")
    assert_same(ditto.model, fedavg.model)
    assert_differ(ditto.personal(0), fedavg.personal(0))


def test_is_local_training_only_without_the_pull():
    local = Run("local", cohort=3).states
    free, pulled = (Run("ditto", {"lam": lam}, cohort=3).states for lam in (0, 0.8))
    for client in (client for client in local if local[client]):
        assert_same(free[client]["personal"], local[client]["personal"])
        assert_differ(pulled[client]["personal"], local[client]["personal"])


def test_unseen_clients_get_the_global_model_and_newcomers_personalize_it():
    protocol = {"newcomers": 0.2, "newcomer_epochs": 0}
    run = Run("ditto", data=make_data([8] * 5), cohort=1, eval=protocol)
    final = run.start(run.model)
    assert_same(run.personal(next(c for c in range(4) if not run.states[c])), final)
    batches = run.batches(2, 4, phase="evaluate")
    assert_same(run.personal(4), pulled_sgd(run, final, final, batches, 0.8))
