"""FedBench's traffic table (Matsuda et al., Table 4), from the bytes that its presets measure."""

import numpy as np
import pytest

import fedrt
from fedrt.data import Dataset, Examples

# Parameters a round for one client, down plus up. Sent140's published model is broken.
PRESETS = "fb_femnist", "fb_shakespeare", "fb_mnist", "fb_cifar10"
WHOLE = 2_413_180, 1_645_140, 2_399_764, 19_870_868
BODY = 2_397_184, 1_598_880, 2_397_184, 18_809_984
PUBLISHED = {
    **dict.fromkeys(("fedavg", "fedprox", "fml", "ditto", "pfedme"), WHOLE),
    **dict.fromkeys(("fedper", "fedrep"), BODY),
    "hypcluster": (3_619_770, 2_467_710, 3_599_646, 29_806_302),
    "fedme": (6_032_950, 4_112_850, 5_999_410, 49_677_170),
    "lgfedavg": (15_996, 46_260, 2_580, 1_060_884),
}
# The index of the cluster or the model that a client chose.
EXTRA_BYTES = {"hypcluster": 8, "fedme": 8}
SHAPES = {
    "fb_femnist": ((1, 28, 28), 62),
    "fb_shakespeare": ((4,), 80),
    "fb_mnist": ((1, 28, 28), 10),
    "fb_cifar10": ((3, 32, 32), 10),
}


def blank_data(shape, classes):
    tokens = len(shape) == 1
    inputs = np.zeros((4, *shape), np.int64 if tokens else np.uint8)
    examples = Examples(inputs, np.arange(4), np.arange(4) // 2)
    return Dataset(examples, examples, classes, ("a", "b"), vocabulary=classes if tokens else None)


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("method", PUBLISHED)
def test_measured_payload_is_the_published_figure(method, preset, tmp_path):
    clients = 2 if method == "fedme" else 1
    result = fedrt.run(
        preset,
        algorithm=method,
        data=blank_data(*SHAPES[preset]),
        partition={"name": "natural", "unlabelled": 1},
        clients=2,
        cohort=clients,
        rounds=1,
        local={"steps": 0},
        eval={"clients": 0, "convergence": False},
        checkpoint={"every": 0},
        engine={"name": "sequential", "threads": 1},
        workers=0,
        quiet=True,
        out=tmp_path,
    )
    measured = result.rounds[0]["bytes"]
    expected = 4 * PUBLISHED[method][PRESETS.index(preset)] + EXTRA_BYTES.get(method, 0)
    assert measured["payload_down"] + measured["payload_up"] == clients * expected
