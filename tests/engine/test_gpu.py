"""The GPU's path. Without a GPU, a recorder of operators stands in for CUDA's graphs."""

import functools
import warnings
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fedrt import Pull
from fedrt.algorithms.apfl import Mix
from fedrt.algorithms.fml import Mutual
from fedrt.algorithms.moon import Contrast
from fedrt.algorithms.perfedavg import HessianFree
from fedrt.engine.graphs import run_steps
from tests.engine.zoo import STACKABLE, assert_same, images, make_engine, trainings

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="Needs a GPU, and --gpu.")
SIZES = (25, 13, 22)
SGD = {"epochs": 3, "momentum": 0.9}
RULES = {
    "pull": lambda model: Pull(model, 0.1),
    "mix": lambda model: Mix(model * 0.9, model.flat.new_tensor(0.5), model, True, False),
    "mutual": lambda model: Mutual(model * 0.9),
    "contrast": lambda model: Contrast(model, model * 0.9, 1.0, 0.5),
}
CASES = {
    **{name: (name, None, SGD) for name in STACKABLE},
    **{name: ("batch norm 2d", rule, {"epochs": 6}) for name, rule in RULES.items()},
    "hessian free": ("mlp", lambda model: HessianFree(model, 0.01, 0.001), {"epochs": 12}),
    "adam": ("mlp", None, SGD | {"optimizer": "adam", "clip": 0.5}),
}


class Recording(TorchDispatchMode):
    """As a CUDA graph: capturing changes nothing, and a replay runs on the same memory."""

    def __init__(self, step):
        super().__init__()
        self.calls, self.overwritten, self.replays = [], [], 0
        with self:
            step()
        for tensor, before in reversed(self.overwritten):
            tensor.copy_(before)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator.overloadpacket.__name__ not in ("_local_scalar_dense", "nonzero"), (
            "The host would wait for the GPU."
        )
        kwargs, schema = kwargs or {}, operator._schema
        given = dict(zip((own.name for own in schema.arguments), args, strict=False)) | kwargs
        for argument in schema.arguments:
            if argument.alias_info and argument.alias_info.is_write:
                written = given[argument.name].data
                self.overwritten.append((written, written.clone()))
        result = operator(*args, **kwargs)
        self.calls.append((operator, args, kwargs, result))
        return result

    @torch.no_grad()
    def __call__(self):
        self.replays += 1
        for operator, args, kwargs, result in self.calls:
            fresh = operator(*args, **kwargs)
            for old, new in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)


def augmented(model):
    return None if model == "tied embedding" else images(crop_padding=1, flip=True)


@pytest.mark.parametrize("case", CASES)
def test_a_step_can_be_replayed_without_python_or_a_wait_for_the_host(case):
    model, rule, local = CASES[case]
    plain, replayed = (make_engine(STACKABLE[model], "stacked", augmented(model)) for _ in "ab")
    recordings = []

    def capture(step):
        recordings.append(Recording(step))
        return recordings[-1]

    replayed.graphs = SimpleNamespace(run=functools.partial(run_steps, capture=capture))
    results = [own.train(trainings(own, SIZES, rule, **local)) for own in (plain, replayed)]
    assert sum(recording.replays for recording in recordings) >= 4
    for expected, got in zip(*results, strict=True):
        assert_same(got.weights, expected.weights, 0)
        assert got.loss == expected.loss


@needs_gpu
@pytest.mark.parametrize("case", CASES)
def test_a_gpu_captures_the_step_and_agrees_with_the_cpu(case):
    model, rule, local = CASES[case]
    cpu, gpu = (
        make_engine(STACKABLE[model], "stacked", augmented(model), device=device)
        for device in ("cpu", "cuda")
    )
    assert gpu.training_data.table.stored.is_cuda
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Steps run without CUDA graphs")
        results = [own.train(trainings(own, SIZES, rule, **local)) for own in (cpu, gpu)]
    assert gpu.graphs.newest is not None
    for expected, got in zip(*results, strict=True):
        assert_same(got.weights, expected.weights, 1e-6)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("engine", ["stacked", "sequential"])
def test_bf16_rounds_coarsely_and_keeps_float32_weights(train, device, engine):
    settings = {"model": "mlp_bn", "rounds": 1, "clients": 3, "local": {"steps": 4}}
    exact, coarse = (
        train(precision=precision, device=device, engine=engine, **settings)
        for precision in ("fp32", "bf16")
    )
    losses = [own.rounds[0]["train_loss"] for own in (exact, coarse)]
    assert 1e-6 < abs(losses[0] - losses[1]) < 0.05
    assert {own.dtype for own in coarse.model().parameters()} == {torch.float32}
