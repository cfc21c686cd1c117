"""The ways in which a run ends badly."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Input was refused before training. The message names the cause and the remedy."""


class RunError(RuntimeError):
    """A run failed after it had started."""


class Diverged(RunError):
    """A client returned NaN or infinity."""


class LinkError(RunError):
    """A transfer failed, as it does with a lost peer. No method is to blame."""


@contextmanager
def link_errors(kind: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kind as error:
        cause = str(error).partition("\n")[0]
        raise LinkError(f"A link between the ranks broke ({cause}).") from error


def unknown(kind: str, name: str, valid: Iterable[str]) -> InputError:
    """The error for a misspelt name, with the nearest valid one."""
    choices = sorted(valid)
    nearest = difflib.get_close_matches(name.lower(), choices, n=1, cutoff=0.5)
    guess = f" Did you mean '{nearest[0]}'?" if nearest else ""
    guess += f" Write several as [{name}]." if "," in name else ""
    return InputError(f"Unknown {kind} '{name}'.{guess} Choose from: {', '.join(choices)}.")
