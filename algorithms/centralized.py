"""Centralized training, the baseline that pools every client's data on the server.

    w ← SGD(w) on all training examples, with one optimizer from the first round to the last

A round is `local.epochs` epochs. No device takes part, so there is no payload.
"""

from pydantic import Field, PositiveInt

from fedrt import Algorithm, Federation


class Centralized(Algorithm):
    """One model, trained on the pooled data."""

    patience: PositiveInt | None = Field(None, exclude=True)
    """Sets `stop.patience`."""

    def setup(self, fed: Federation) -> None:
        fed.state["progress"] = None

    def server(self, fed: Federation) -> None:
        trained = fed.run(fed.pooled.train(fed.model, resume=fed.state["progress"]))
        fed.model, fed.state["progress"] = trained.weights, trained.progress
