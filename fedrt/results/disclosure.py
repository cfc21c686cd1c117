"""What a private run may show: all else comes from its clients without noise."""

from typing import Any

# fmt: off
_PUBLIC = {
    "round", "rounds", "format_version", "algorithm", "personalizes", "parameters", "epsilon",
    "delta", "noise", "public_test", "hardware", "versions", "repeatable",
    "nondeterministic_operators",
}
_SCORES = {
    "accuracy", "test_loss", "global_accuracy", "final_accuracy", "final_loss", "chance_accuracy",
    "chance_loss",
}
# fmt: on


def released(figures: dict[str, Any], public_test: bool) -> dict[str, Any]:
    """Of a round's record or a summary. A score on clients' own test rows has no noise either."""
    shown = _PUBLIC | _SCORES if public_test else _PUBLIC
    return {key: value for key, value in figures.items() if key in shown}
