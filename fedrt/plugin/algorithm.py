"""The base class of every method."""

from abc import abstractmethod
from typing import Any, ClassVar

from fedrt.base.options import Part
from fedrt.plugin.device import Device
from fedrt.plugin.federation import Federation
from fedrt.plugin.messages import Mixture
from fedrt.plugin.weights import Weights


class Algorithm(Part):
    """A method: its options as fields, a server half, and async client halves that it asks for.

    Instances are frozen. What must last goes in `fed.state` or `device.state`.
    """

    defaults: ClassVar[dict[str, Any]] = {}
    """Settings that the method needs unless a preset or the user says otherwise."""

    uploads_updates: ClassVar[bool] = True
    """False if clients upload models rather than changes, which cannot be sparsified or clipped."""

    asynchronous: ClassVar[bool] = False
    """True if the server takes uploads as they arrive, with `Federation.collect_first`."""

    @property
    def needs(self) -> set[str]:
        """What the run must have: `labels` (a class for each example), `classes` (and an output
        for each class), `numbers` (no tokens), `validation`, `unlabelled`."""
        return set()

    def check(self, model: Weights) -> None:
        """Raises `InputError`, before any worker starts, if the method cannot apply."""

    def setup(self, fed: Federation) -> None:
        """Runs once before round 1, and may ask clients."""

    @abstractmethod
    def server(self, fed: Federation) -> None:
        """One round."""

    # Evaluation. Its traffic is booked apart, and its changes to any state are discarded.

    def global_model(self, fed: Federation) -> Weights | None:
        """What is tested each round and saved at the end; None if the method has no such model."""
        return fed.model

    def serve(self, fed: Federation, clients: list[int]) -> dict[str, Any]:
        """The download for `personal` and `newcomer`. It may ask the clients first."""
        return {"model": fed.model}

    async def personal(self, device: Device, /, *args: Any, **download: Any) -> Weights | Mixture:
        """The model that a client ends up with, whether it was ever sampled or not."""
        model: Weights = download["model"]
        return model

    async def newcomer(self, device: Device, /, *args: Any, **download: Any) -> Weights | Mixture:
        """The model for a client that joins after training."""
        return await self.personal(device, **download)

    async def finetune(self, device: Device, model: Weights) -> Weights:
        """Tunes a personal model, or a member of a mixture. `device.local` has the epochs."""
        return (await device.train(model)).weights
