import pytest

from fedrt import InputError
from fedrt.launcher import methods

TROUBLE = {
    "devices": {"name": "phones", "dropout": 0.3, "deadline_seconds": 0.2, "partial": True},
    "compression": {"name": "qsgd", "direction": "both", "error_feedback": True},
    "attack": {"name": "sign_flip", "scale": 0.1},
}


@pytest.mark.parametrize("name", methods.BUILT_IN)
def test_every_method_runs_with_dropouts_deadlines_and_codes(train, name):
    settings = {"algorithm": name, "model": "fedrt.testing:Network", "rounds": 3, "cohort": 5}
    settings |= {"local": {"batch_size": 64}, "eval": {"clients": 2}} | TROUBLE
    if name == "fedasync":
        # Its round is a single upload.
        settings["rounds"] = 15
    if name == "subfedavg":
        for wrapper, other in (("compression", "attack"), ("attack", "compression")):
            with pytest.raises(InputError, match=f"^{wrapper}.*bare tensor"):
                train(**settings | {other: "none", "clients": 5})
        settings |= {"compression": "none", "attack": "label_flip"}
    result = train(**settings)
    assert result.summary["personalized_accuracy"] is not None
    assert (result.summary["bytes"]["discarded"] > 0) == (name not in ("local", "centralized"))
