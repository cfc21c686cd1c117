"""What a private run may show: all else comes from its clients without noise."""

from typing import Any

from fedrt.results.metrics import ALWAYS

# fmt: off
_PUBLIC = {
    "round", "rounds", "format_version", "algorithm", "personalizes", "parameters", "epsilon",
    "delta", "noise", "public_test", "hardware", "versions", "repeatable",
    "nondeterministic_operators",
}
# fmt: on
_OF_GLOBAL_MODEL = {ALWAYS, "test_loss", "metrics", "scored", "task"}


def released(figures: dict[str, Any], public_test: bool) -> dict[str, Any]:
    """Of a round's record or a summary. A score on clients' own test rows has no noise either."""
    shown = _PUBLIC
    if public_test:
        names = (ALWAYS, *figures.get("scored", ()))
        scores = {f"{kind}_{name}" for kind in ("global", "final", "chance") for name in names}
        shown = shown | _OF_GLOBAL_MODEL | scores
    return {key: value for key, value in figures.items() if key in shown}
