import os

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedrt.base.errors import InputError
from fedrt.launcher import placement as module
from fedrt.launcher.placement import Host, place


def host(gpus=0, cores=range(8), name="a", quota=None, **fields):
    return Host(name, list(cores), quota or len(cores), gpus, **fields)


def devices(placement):
    return " ".join(seat.device for seat in placement.seats)


def cores(placement):
    return [seat.cores for seat in placement.seats]


@pytest.mark.parametrize(
    ("gpus", "ranks", "expected", "backend", "coordinator_trains"),
    [
        (3, 3, "cuda:0 cuda:1 cuda:2", "nccl", True),
        (4, 2, "cuda:0 cuda:1", "nccl", True),
        (2, 3, "cpu cuda:0 cuda:1", "gloo", False),
        (1, 2, "cpu cuda:0", "gloo", False),
        (2, 5, "cpu cuda:0 cuda:1 cuda:0 cuda:1", "gloo", False),
        (0, 3, "cpu cpu cpu", "gloo", False),
        (2, 1, "cuda:0", None, True),
        (0, 1, "cpu", None, True),
    ],
)
def test_the_table(gpus, ranks, expected, backend, coordinator_trains):
    placement = place([(host(gpus), ranks)])
    assert (devices(placement), placement.backend) == (expected, backend)
    assert placement.trainers == list(range(0 if coordinator_trains else 1, ranks))


@pytest.mark.parametrize(
    ("own", "cohort", "workers"),
    [(host(4), 10, 3), (host(4), 2, 1), (host(1), 10, 0), (host(quota=3), 10, 3), (host(), 5, 5)],
)
def test_by_default_no_gpu_or_core_idles_while_a_client_waits(own, cohort, workers):
    assert own.default_workers(cohort) == workers


@pytest.mark.parametrize(
    ("gpus", "ranks", "backend"), [(3, 3, "nccl"), (2, 3, "nccl"), (2, 4, "gloo"), (0, 3, "gloo")]
)
def test_workers_pool_over_nccl_when_each_has_a_gpu(gpus, ranks, backend):
    assert place([(host(gpus), ranks)]).crew_backend == backend


def test_nccl_shares_a_gpu_only_when_told_to():
    placement = place([(host(1, gpus_shareable=True), 3)])
    assert (devices(placement), placement.backend) == ("cuda:0 cuda:0 cuda:0", "nccl")


def test_several_hosts_use_nccl_only_if_every_rank_has_a_gpu():
    placement = place([(host(2), 2), (host(2, name="b"), 2)])
    assert (devices(placement), placement.backend) == ("cuda:0 cuda:1 cuda:0 cuda:1", "nccl")
    placement = place([(host(2, node="0"), 3), (host(2, node="1"), 2)])
    assert (devices(placement), placement.backend) == ("cpu cuda:0 cuda:1 cuda:0 cuda:1", "gloo")


def test_a_host_without_gpus_may_only_coordinate_those_with():
    assert devices(place([(host(), 1), (host(2, name="b"), 2)])) == "cpu cuda:0 cuda:1"
    with pytest.raises(InputError, match="b has GPUs and a has none"):
        place([(host(), 2), (host(2, name="b"), 2)])


def test_ranks_that_each_see_their_own_gpu_use_nccl():
    placement = place([(host(1, visible=str(index)), 1) for index in range(2)])
    assert (devices(placement), placement.backend) == ("cuda:0 cuda:0", "nccl")
    assert cores(placement) == [(0, 1, 2, 3), (4, 5, 6, 7)]


def test_ranks_that_a_launcher_bound_to_sockets_stay_there():
    placement = place([(host(4, range(4)), 2), (host(4, range(4, 8)), 2)])
    assert devices(placement) == "cuda:0 cuda:1 cuda:2 cuda:3"
    assert cores(placement) == [(0, 1), (2, 3), (4, 5), (6, 7)]


def test_workers_divide_the_allowed_cores_and_a_quota_sets_only_their_threads():
    placement = place([(host(cores=[2, 3, 6, 7, 9]), 3)])
    assert (cores(placement), placement.threads) == ([(), (2, 3), (6, 7)], 2)
    placement = place([(host(cores=range(64), quota=6), 3)])
    assert (cores(placement), placement.threads) == ([(), (), ()], 3)


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(1, 9), st.integers(1, 6)), min_size=1))
def test_no_core_is_given_twice_and_nccl_never_gets_a_gpu_twice(specs):
    hosts = [(host(g, range(c), str(i)), ranks) for i, (g, c, ranks) in enumerate(specs)]
    placement = place(hosts)
    assert [s.host for s in placement.seats] == [h.name for h, n in hosts for _ in range(n)]
    taken = [(seat.host, core) for seat in placement.seats for core in seat.cores]
    if placement.backend == "nccl":
        taken += [(seat.host, seat.device) for seat in placement.seats]
    assert len(set(taken)) == len(taken)
    assert placement.threads >= 1


def test_a_host_is_what_this_process_may_use(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {5, 1, 3}, raising=False)
    monkeypatch.setattr(module, "cpu_quota", lambda: 2)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    here = Host.here("auto")
    assert (here.cores, here.quota, here.gpus, here.visible) == ([1, 3, 5], 2, 2, "4,6")
    assert Host.here("cpu").gpus == 0


@pytest.mark.skipif(not torch.cuda._is_compiled(), reason="Needs a CUDA build of PyTorch.")
@pytest.mark.parametrize(("visible", "gpus"), [("0,1,2,3", 4), ("3,1", 2), ("", 0), ("1,-1,2", 1)])
def test_cuda_visible_devices_is_honoured(monkeypatch, visible, gpus):
    # Only the driver's count is a stand-in. PyTorch itself reads the variable.
    monkeypatch.setattr(torch.cuda, "_raw_device_count_nvml", lambda: 4)
    monkeypatch.setattr(torch.cuda, "_cached_device_count", None)
    monkeypatch.setattr(torch.cuda, "_initialized", False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert Host.here("auto").gpus == gpus
    if not gpus:
        with pytest.raises(InputError, match="CUDA_VISIBLE_DEVICES"):
            Host.here("cuda")


def test_a_gpu_that_cannot_start_is_refused_with_the_remedy(monkeypatch):
    def too_old(gpu):
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setattr(torch.cuda, "get_device_properties", too_old)
    with pytest.raises(InputError, match=r"suits its driver.*too old"):
        host(1).measured()


def test_ranks_that_share_a_gpu_share_its_memory():
    memories = [place([(host(2, gpu_bytes=80), ranks)]).gpu_bytes for ranks in (2, 3, 4)]
    assert memories == [80, 80, 40]
