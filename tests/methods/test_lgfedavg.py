import pytest

from fedrt import InputError
from tests.methods.harness import Run, assert_differ, assert_same, mlp, normed
from tests.methods.test_fedper import NEWCOMER, join, reference

WHOLE, HEAD = 8 * 43, 8 * 18


def own_body(shared, own):
    return join(own, shared)


@pytest.mark.parametrize(("model", "warmup"), [(mlp, 0), (normed, 2)])
def test_matches_the_reference_for_members_and_newcomers(model, warmup):
    run = Run("lgfedavg", {"warmup_rounds": warmup}, model=model, cohort=2, rounds=5, **NEWCOMER)
    head, own = reference(run, own_body, warmup=warmup)
    for client in own:
        assert_same(run.personal(client), join(own[client], head))
    assert_differ(run.personal(0), run.personal(1))


def test_the_body_travels_in_the_warm_up_and_once_after_it():
    sizes = [record["bytes"] for record in Run("lgfedavg", rounds=5).rounds]
    assert [own["payload_down"] / 4 for own in sizes] == [WHOLE, WHOLE, HEAD, HEAD, HEAD]
    assert [own["payload_up"] / 4 for own in sizes] == [WHOLE, HEAD, HEAD, HEAD, HEAD]


def test_newcomers_may_start_from_the_mean_body():
    run = Run("lgfedavg", {"newcomer_start": "mean_personal", "warmup_rounds": 0}, **NEWCOMER)
    assert_same(run.personal(3), reference(run, own_body)[0])


def test_newcomers_may_mix_every_clients_model():
    run = Run("lgfedavg", {"newcomer_ensemble": True, "warmup_rounds": 0}, **NEWCOMER)
    head, own = reference(run, own_body)
    mixture = run.personal(3)
    assert mixture.shares.tolist() == pytest.approx([1 / 3] * 3)
    for client, member in enumerate(mixture.members):
        assert_same(member, join(own[client], head))


def test_refuses_a_warm_up_as_long_as_the_run():
    with pytest.raises(InputError, match="every round plain FedAvg"):
        Run("lgfedavg", {"warmup_rounds": 2})
