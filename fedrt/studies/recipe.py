"""FedZoo-Bench's Tables I and II: which approach a setting rewards."""

from dataclasses import dataclass
from typing import Literal

Approach = Literal["personalized", "global"]

# Table I, by local epochs. Personalized methods win below the threshold, and global ones above.
THRESHOLDS = {
    "dirichlet": {1: 0.3, 5: 0.3, 10: 0.5, 20: 0.5},
    "label_skew": {1: 0.8, 5: 0.8, 10: 0.8, 20: 0.9},
}
LEVELS = {"dirichlet": "alpha", "label_skew": "the share of the classes that a client holds"}
# Table II.
RECOMMENDED: dict[str, dict[Approach, tuple[float, float]]] = {
    "dirichlet": {"personalized": (0.01, 0.3), "global": (0.3, 1)},
    "label_skew": {"personalized": (0.2, 0.5), "global": (0.8, 0.9)},
}
POPULATIONS = {"dirichlet": (20, 100), "label_skew": (20, 100, 500)}
EPOCHS = (1, 5, 10, 20)
SAMPLE_RATES = (0.1, 0.4)


@dataclass(frozen=True)
class Advice:
    approach: Approach | None
    """None where there is no answer."""
    reasons: tuple[str, ...]
    outside: tuple[str, ...] = ()
    """How the setting differs from those that the paper covers."""

    @property
    def headline(self) -> str:
        if self.approach is None:
            return "Neither global nor personalized methods are known to win in this setting."
        return f"This setting {'likely ' * bool(self.outside)}rewards {self.approach} methods."

    def __str__(self) -> str:
        outside = ["It lies outside the paper's tables:", *(f"- {own}" for own in self.outside)]
        return "\n".join([self.headline, *self.reasons, *(outside if self.outside else ())])


@dataclass(frozen=True)
class Situation:
    data: str
    partition: str
    level: float | None
    """Dirichlet's alpha, or under label skew the share of the classes that a client holds."""
    epochs: int
    clients: int
    sample_rate: float
    local_test: str


def level_of(partition: str, alpha: float | None, held: int | None, classes: int) -> float | None:
    if partition == "label_skew":
        return held / classes if held and classes else None
    return alpha if partition == "dirichlet" else None


def look_up(situation: Situation) -> Advice:
    partition, level, epochs = situation.partition, situation.level, situation.epochs
    if partition == "iid":
        reason = "Identically distributed clients lie past every threshold of Table I."
        return Advice("global", (reason,), ("Table II recommends only skewed partitions.",))
    if situation.local_test == "whole":
        reason = "Every client is tested on the whole test set, which no personal model suits."
        return Advice("global", (reason,), ("They test a client on the classes that it holds.",))
    if partition not in THRESHOLDS or level is None:
        return Advice(None, (), (f"They cover dirichlet and label_skew, not {partition}.",))

    ranges = RECOMMENDED[partition].items()
    recommended = next((side for side, (low, high) in ranges if low <= level <= high), None)
    # Between two tabulated numbers of epochs, the threshold lies between theirs.
    fewer = max((own for own in EPOCHS if own <= epochs), default=EPOCHS[0])
    more = min((own for own in EPOCHS if own >= epochs), default=EPOCHS[-1])
    low, high = THRESHOLDS[partition][fewer], THRESHOLDS[partition][more]
    threshold = f"{low:g}" if low == high else f"between {low:g} and {high:g}"
    reasons = [
        f"FedZoo-Bench's Table I: at local.epochs={epochs}, personalized methods win below a "
        f"threshold of {threshold} in {LEVELS[partition]}, and global ones above. Here it is "
        f"{level:g}."
    ]
    approach: Approach | None
    if low <= level <= high:
        approach = recommended if low == high else None
        reasons.append("That is on the threshold, so expect a small difference.")
    else:
        approach = "personalized" if level < low else "global"
    if recommended:
        clash = ", against Table I at these epochs" * (approach not in (None, recommended))
        reasons.append(f"Table II recommends this level for testing {recommended} methods{clash}.")
    outside = _outside(situation, recommended)
    # Under label skew a client holds its classes about equally, so the two tests nearly agree.
    if partition == "dirichlet" and situation.local_test != "by_class":
        approach = "personalized" if level <= high else None
        reasons[1:] = [
            "The paper tests a client on all its classes alike. This run tests it on the mix that "
            "it trains on, which moves the threshold up, by how much the tables cannot say."
        ]
        outside.append(f"They have partition.local_test=by_class, not {situation.local_test}.")
    return Advice(approach, tuple(reasons), tuple(outside))


def _outside(situation: Situation, recommended: Approach | None) -> list[str]:
    populations, (least, most) = POPULATIONS[situation.partition], SAMPLE_RATES
    spans = (f"{low:g} to {high:g}" for low, high in RECOMMENDED[situation.partition].values())
    departures = {
        f"Table II recommends levels of {' and '.join(spans)}, not {situation.level:g}.": (
            recommended is None
        ),
        f"They cover {_either(EPOCHS)} local epochs, not {situation.epochs}.": (
            situation.epochs not in EPOCHS
        ),
        f"They cover {_either(populations)} clients, not {situation.clients:,}.": (
            situation.clients not in populations
        ),
        f"They cover sample rates of {least} to {most}, not {situation.sample_rate:.3g}.": (
            not least <= situation.sample_rate <= most
        ),
        f"They were measured on cifar10, not {situation.data}.": situation.data != "cifar10",
    }
    return [text for text, departs in departures.items() if departs]


def _either(numbers: tuple[int, ...]) -> str:
    return f"{', '.join(map(str, numbers[:-1]))} or {numbers[-1]}"
