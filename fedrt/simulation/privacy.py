"""Client-level differential privacy, with a trusted server.

Each client joins a round by itself with the chance cohort / population. Its update is clipped; the
sum gets Gaussian noise, and is divided by the expected cohort, which reveals nothing.
"""

import functools
import logging
from types import ModuleType
from typing import Any, Self

import torch
from pydantic import Field, PositiveFloat, model_validator
from torch import Tensor

from fedrt.base.errors import InputError
from fedrt.base.options import Part
from fedrt.plugin.weights import Weights

UPLOAD, DOWNLOAD = "update", "model"


class Privacy(Part):
    """Updates are used as they are."""

    name: Any = "none"


class Gaussian(Privacy):
    """Clips each update, and adds noise to their sum (McMahan et al., 2018)."""

    clip: PositiveFloat = 1.0
    """The largest Euclidean norm of a client's update."""
    noise_multiplier: float | None = Field(None, ge=0)
    """The noise's standard deviation on the sum, as a multiple of the clip."""
    epsilon: float | None = Field(None, ge=0.01, le=1000)
    """The budget for all rounds. It sets the noise multiplier, unless that is given beside it."""
    delta: float | None = Field(None, gt=0, lt=1)
    """By default 1e-5, or a tenth of one over the population if that is less."""
    seed: int | None = Field(None, ge=0, lt=2**63)
    """Makes a repeatable simulation, whose noise anyone with the configuration can remove."""

    @model_validator(mode="after")
    def _has_a_target(self) -> Self:
        if self.noise_multiplier is None and self.epsilon is None:
            raise ValueError("set either privacy.noise_multiplier or privacy.epsilon")
        return self

    def settled(self, cohort: int, population: int, rounds: int) -> Self:
        """With its delta and its noise, which must keep so many rounds within the budget."""
        rate = cohort / population
        own = self.model_copy(update={"delta": self.delta or min(1e-5, 0.1 / population)})
        if own.noise_multiplier is None:
            return own.model_copy(update={"noise_multiplier": own._calibrate(rate, rounds)})
        spent = own.spent(rate, rounds)
        if own.epsilon and spent > own.epsilon * (1 + 1e-9):
            raise InputError(
                f"With this noise, {rounds:,} rounds spend an epsilon of {spent:.4g}, which is "
                f"past the budget privacy.epsilon={own.epsilon:g}. Raise that, or lower rounds."
            )
        return own

    def _calibrate(self, rate: float, rounds: int) -> float:
        accounting = _accounting()
        try:
            found = accounting.calibrate_dp_mechanism(
                accounting.rdp.RdpAccountant,
                functools.partial(_event, rate, rounds),
                self.epsilon,
                self.delta,
                accounting.LowerEndpointAndGuess(0.01, 1),
                tol=1e-4,
            )
        except (ValueError, accounting.mechanism_calibration.NoBracketIntervalFoundError) as error:
            raise InputError(
                f"No noise gives privacy.epsilon={self.epsilon} here. Choose another, or set "
                "privacy.noise_multiplier."
            ) from error
        return float(found)

    def spent(self, rate: float, rounds: int) -> float:
        """Epsilon after so many rounds, by Rényi accounting. It is infinite without noise."""
        accountant = _accounting().rdp.RdpAccountant()
        accountant.compose(_event(rate, rounds, self.noise_multiplier))
        return float(accountant.get_epsilon(self.delta))

    def clipped(self, update: Weights) -> Weights:
        # In float32, a norm of millions of values comes out too small.
        norm: Tensor = torch.linalg.vector_norm(update.flat, dtype=torch.float64)
        return update * (self.clip / norm.clamp(min=self.clip))

    def release(self, total: Weights, cohort: int, normal: Tensor) -> Weights:
        noise = normal.to(total.flat)
        return total.like((total.flat + noise * (self.noise_multiplier or 0) * self.clip) / cohort)


KINDS: dict[str, type[Part]] = {"none": Privacy, "gaussian": Gaussian}


def unprotected(reason: str) -> InputError:
    return InputError(
        f"privacy=gaussian cannot protect this run, because {reason}. It covers methods that ask "
        f"`fed.sample()` once a round, with the download `{DOWNLOAD}`, for the one upload "
        f"`{UPLOAD}`: the Mean of that model's change. Their server half sees nothing else. "
        "Choose such a method, or privacy=none."
    )


def _event(rate: float, rounds: int, noise_multiplier: float | None) -> Any:
    accounting = _accounting()
    round = accounting.PoissonSampledDpEvent(rate, accounting.GaussianDpEvent(noise_multiplier))
    return accounting.SelfComposedDpEvent(round, rounds)


def _is_news(record: logging.LogRecord) -> bool:
    return "failed to converge" not in str(record.msg)


def _accounting() -> ModuleType:
    try:
        import dp_accounting
    except ImportError as error:
        raise InputError(
            "privacy=gaussian needs the accountant dp-accounting. In fedrt's folder, run: "
            'pip install ".[privacy]"'
        ) from error
    # It warns of each Rényi order that it skips, which only makes epsilon more cautious.
    logging.getLogger("absl").addFilter(_is_news)
    module: ModuleType = dp_accounting
    return module
