"""A stateful method that a test steers through files in each host's working folder."""

import time
from pathlib import Path

from fedrt.algorithms.scaffold import Scaffold


def hold(name):
    if Path(f"hold-{name}").exists():
        Path(f"held-{name}").touch()
        while Path(f"hold-{name}").exists():
            time.sleep(0.01)


class Steered(Scaffold):
    def server(self, fed):
        hold(f"server-{fed.round}")
        super().server(fed)

    async def client(self, device, model, control):
        hold(f"client-{device.round}")
        if model.flat.is_cuda:
            Path(f"test-batch-{device._engine.test_batch}").touch()
        if Path(f"fail-{device.round}-{device.id}").exists():
            raise ZeroDivisionError("the method's own fault")
        return await super().client(device, model, control)
