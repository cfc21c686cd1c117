"""The ways in which a run ends badly."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Input was refused before training. The message names the cause and the remedy."""


class RunError(RuntimeError):
    """A run failed after it had started."""


class Diverged(RunError):
    """A client returned NaN or infinity."""


class TransferError(RunError):
    """No method is to blame, and the ranks can no longer tell each other."""


class LinkError(TransferError):
    """A link broke, as it does with a lost peer. A restart may help."""


class BackendError(TransferError):
    """NCCL or Gloo refused a call, and would again."""


def unknown(kind: str, name: str, valid: Iterable[str]) -> InputError:
    """The error for a misspelt name, with the nearest valid one."""
    choices = sorted(valid)
    nearest = difflib.get_close_matches(name.lower(), choices, n=1, cutoff=0.5)
    guess = f" Did you mean '{nearest[0]}'?" if nearest else ""
    guess += f" Write several as [{name}]." if "," in name else ""
    return InputError(f"Unknown {kind} '{name}'.{guess} Choose from: {', '.join(choices)}.")
