"""Whole runs on a GPU: every method, the wrappers, and resuming."""

import numpy as np
import pytest
import torch

import fedrt
from fedrt.base.errors import RunError
from fedrt.engine import graphs
from fedrt.launcher.methods import BUILT_IN
from tests.engine.zoo import tokens
from tests.methods.test_common import EVENTFUL
from tests.support import hashes

pytestmark = pytest.mark.filterwarnings(f"error:{graphs.FAILED}")
INPUTS = np.random.default_rng(0).normal(size=(150, 6)).astype(np.float32)
SMALL = {
    "data": {"x_train": INPUTS, "y_train": INPUTS[:, :3].argmax(1)},
    "model": "mlp_bn",
    "partition": "dirichlet",
    "partition.alpha": 5,
    "clients": 4,
    "cohort": 2,
    "rounds": 3,
    "local": {"epochs": 1, "batch_size": 12, "lr": 0.01, "momentum": 0.5},
}
OWN = EVENTFUL | {"feddf": {"partition.unlabelled": 20}, "fedbuff": {"algorithm.buffer": 2}}
WRAPPERS = {
    **{
        f"compression {name}": {"compression": {"name": name, "direction": "both"}}
        for name in ("topk", "qsgd")
    },
    "error feedback": {"compression": {"name": "topk", "error_feedback": True}},
    "privacy": {"model": "mlp", "privacy": {"name": "gaussian", "noise_multiplier": 1, "seed": 0}},
    "median": {"aggregation": "median", "cohort": 3},
    "krum": {"aggregation": "krum", "cohort": 4},
    "sign flip": {"attack": {"name": "sign_flip", "fraction": 0.5}},
    "label flip": {"attack": {"name": "label_flip", "fraction": 0.5}},
    "clock": {"devices": {"name": "phones", "dropout": 0.3}},
    "pooled": {"transfer": "pooled"},
    "spilled state": {"algorithm": "scaffold", "state.cache_mb": 0},
    "newcomers": {"eval.newcomers": 0.25, "eval.newcomer_epochs": 1, "finetune.epochs": 1},
    "sequential": {"engine": "sequential"},
    "regression": {"loss": "mse"},
    "lstm": {"data": tokens(), "model": "sent_lstm", "rounds": 1},
}


def losses(result):
    return [record["train_loss"] for record in result.rounds]


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_method_agrees_with_the_cpu_and_resumes_to_the_same_bits(gpu, train, name):
    settings = SMALL | {"algorithm": name} | OWN.get(name, {})
    cpu, unbroken = (train(device=device, **settings) for device in ("cpu", "cuda"))
    assert losses(unbroken) == pytest.approx(losses(cpu), rel=1e-3)
    # Replayed steps count though their Python does not run, and padding does not.
    assert unbroken.summary["client_flops"] == cpu.summary["client_flops"]
    # Once resumed, it starts without graphs, where the unbroken run replays them.
    broken = train(device="cuda", **settings | {"rounds": 2})
    resumed = fedrt.resume(broken.folder, rounds=3, quiet=True, data=SMALL["data"])
    assert hashes(resumed) == hashes(unbroken)
    assert resumed.summary["repeatable"]


@pytest.mark.parametrize("name", ["fedprox", "scaffold", "ditto", "apfl", "pfedme", "feddf"])
def test_a_falling_learning_rate_needs_no_new_graph(machine, train, name):
    captures, settings = [], SMALL | {"algorithm": name, "local.schedule": "cosine"}
    settings |= OWN.get(name, {}) | {"model": "linear", "rounds": 4}
    train(device="cuda", on_round=lambda _: captures.append(machine.captures), **settings)
    assert 0 < captures[1] == captures[3]


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrapper_agrees_with_the_cpu(gpu, train, name):
    cpu, cuda = (train(device=device, **SMALL | WRAPPERS[name]) for device in ("cpu", "cuda"))
    assert losses(cuda) == pytest.approx(losses(cpu), rel=1e-3)
    assert cuda.summary["final_loss"] == pytest.approx(cpu.summary["final_loss"], rel=1e-3)


def test_a_run_from_a_gpu_opens_on_the_cpu(gpu, train):
    result = train(device="cuda", algorithm="fedper", **SMALL)
    assert all(weight.is_cpu for weight in result.personal_model(1).parameters())


def test_one_gpu_runs_in_one_process_which_sums_there(machine, train):
    result = train(**SMALL, workers=None)
    assert [seat["device"] for seat in result.summary["placement"]["seats"]] == ["cuda:0"]


@pytest.mark.parametrize(("given", "batches"), [(None, 1), (8, 4)])
def test_eval_batch_size_overrides_the_device_s(machine, train, given, batches):
    settings = {"model": "linear", "rounds": 1, "local.epochs": 0, "eval.batch_size": given}
    result = train(device="cuda", **SMALL | settings | {"local": {}})
    assert result.config["eval"]["batch_size"] == (given or 8192)
    machine.launched.clear()
    train(device="cuda", **SMALL | settings | {"local": {}, "rounds": 2, "eval.window": 2})
    longer = machine.launched["baddbmm"]
    machine.launched.clear()
    train(device="cuda", **SMALL | settings | {"local": {}})
    assert longer - machine.launched["baddbmm"] == batches


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("engine", ["stacked", "sequential"])
def test_bf16_rounds_coarsely_and_keeps_float32_weights(gpu, train, device, engine):
    settings = {"model": "mlp_bn", "rounds": 1, "clients": 3, "local": {"steps": 4}}
    exact, coarse = (
        train(precision=precision, device=device, engine=engine, **settings)
        for precision in ("fp32", "bf16")
    )
    assert 1e-6 < abs(losses(exact)[0] - losses(coarse)[0]) < 0.05
    assert {own.dtype for own in coarse.model().parameters()} == {torch.float32}


class Hungry(fedrt.FedAvg):
    async def client(self, device, model):
        if torch.cuda.is_available():
            torch.empty(2**50, device=model.flat.device)
        raise torch.OutOfMemoryError("CUDA out of memory.")


def test_running_out_of_gpu_memory_names_the_setting_to_lower(gpu, train):
    with pytest.raises(RunError, match=r"GPU memory. Lower engine\.stack"):
        train(algorithm=Hungry, device="cuda", **SMALL)


def test_the_pretend_gpu_refuses_what_a_real_one_would(machine):
    there, here = torch.ones(2, device="cuda"), torch.ones(2)
    with pytest.raises(RuntimeError, match="same device"):
        there[:1] + here
    with pytest.raises(TypeError, match="numpy"):
        there.numpy()
    with pytest.raises(RuntimeError, match="ordinal"):
        here.to("cuda:1")
