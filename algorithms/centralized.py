"""Centralized training, the baseline that pools every client's data on the server.

    w ← SGD(w) on all training examples, with one optimizer from the first round to the last

A round is `local.epochs` epochs. No device takes part, so there is no payload.
"""

import math

from pydantic import PositiveInt

from fedrt import Algorithm, Federation


class Centralized(Algorithm):
    """One model, trained on the pooled data."""

    patience: PositiveInt | None = None
    """Stop after this many rounds in a row without a new best validation loss, as FedBench does.
    The last model is kept, not the best."""

    @property
    def needs(self) -> set[str]:
        return {"validation"} if self.patience else set()

    def setup(self, fed: Federation) -> None:
        fed.state.update(progress=None, best=math.inf, waited=0)

    def server(self, fed: Federation) -> None:
        state, pooled = fed.state, fed.pooled
        if state["waited"] == self.patience:
            return
        trained = fed.run(pooled.train(fed.model, resume=state["progress"]))
        fed.model, state["progress"] = trained.weights, trained.progress
        if self.patience:
            loss = fed.run(pooled.predict(fed.model, "validation")).loss
            fed.record(validation_loss=loss)
            state["waited"] = 0 if loss < state["best"] else state["waited"] + 1
            state["best"] = min(loss, state["best"])
