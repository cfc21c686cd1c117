"""What a comparison goes by: the figure that ranks its rows, and the one that selects values."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fedrt.base.errors import InputError, unknown
from fedrt.studies.figures import KINDS, RELEASED, Entry, Measure, measures_of
from fedrt.studies.keys import printable
from fedrt.studies.runs import RECORDED, Scored, keeps_secret

MODELS = ("global", "personalized")
DIRECTIONS = {"min": -1, "max": 1}


class Asked(NamedTuple):
    """A figure as the user names it. What was left open is empty."""

    kind: str = ""
    name: str = ""
    better: int = 0


def parse(
    option: str,
    word: str,
    metrics: Mapping[str, Scored],
    recorded: Collection[str] | None,
    keys: Collection[str] = (),
) -> Asked:
    """Before the runs, `recorded` is None, and a direction marks a name that they may record.

    `keys` are the settings that the word might have meant instead.
    """
    way, text = re.findall(r"^(?:(min|max):)?(.*)", word.strip(), re.IGNORECASE | re.DOTALL)[0]
    recorded = [text] * bool(way) if recorded is None else recorded
    plain = {name: Asked(RECORDED, name) for name in recorded}
    plain |= {name: Asked("", name) for name in metrics} | {kind: Asked(kind) for kind in MODELS}
    spellings = {f"{RECORDED}_{name}": Asked(RECORDED, name) for name in recorded} | plain
    spellings |= {f"{kind}_{name}": Asked(kind, name) for kind in KINDS for name in metrics}
    spellings["test_loss"] = Asked("global", "loss")
    if not (asked := spellings.get(text) or spellings.get(text.lower())) or (way and not asked[1]):
        names = plain.keys() - (MODELS if option == "select" else ())
        found = unknown("key to select", word, keys) if keys else unknown("metric", word, names)
        others = f" Or name one of {', '.join(sorted(names))}." * bool(keys)
        raise InputError(
            f"{found}{others} A metric must be in the runs' "
            "eval.metrics, and a recorded figure needs min: or max: before it."
        )
    if option == "select" and asked.kind not in ("", "validation", RECORDED):
        raise InputError(
            f"select chooses on validation data, never on test data, as select={word} would. "
            f"Write select={asked.name or 'KEY'}."
        )
    known = 0 if asked.kind == RECORDED or not asked.name else metrics[asked.name].better
    if asked.name and not (way or known):
        raise InputError(
            f"Nothing says whether a high or a low {asked.name} is better. "
            f"Write {option}=max:{text} or {option}=min:{text}."
        )
    return asked._replace(better=DIRECTIONS.get(way.lower(), known))


@dataclass(frozen=True)
class Ranking:
    kind: str
    name: str
    metric: str
    """The one that fairness and failures go by: `name`, unless that is a recorded figure."""
    measures: dict[str, Measure]
    """Of every figure."""

    @property
    def figure(self) -> str:
        return f"{self.kind}_{self.name}"

    @property
    def measure(self) -> Measure:
        return self.measures[self.figure]


class Criteria:
    def __init__(
        self,
        entries: Sequence[Entry],
        metric: str | None = None,
        select: str | None = None,
        leads: Sequence[str] = (),
    ) -> None:
        """`leads` are the metrics that a sweep asked for, which go before the runs' own order."""
        self.entries, self.leads = entries, leads
        scored = {name: own for entry in entries for name, own in entry.summary.scored.items()}
        recorded = {name for entry in entries for name in entry.run.recorded}
        self.metrics = RELEASED | {
            name: Measure.for_metric(name, own) for name, own in scored.items() if not own.per_class
        }
        self.recorded: dict[str, Measure] = {}
        """Those that were asked for."""
        self.selects, self.ranks = (
            parse(option, word, scored, recorded) if word else Asked()
            for option, word in (("select", select), ("metric", metric))
        )
        for kind, name, better in (self.selects, self.ranks):
            if kind == RECORDED:
                self.recorded[name] = Measure(printable(name), "score", better)
            elif name in self.metrics:
                self.metrics[name] = replace(self.metrics[name], better=better)
            elif name:
                raise InputError(f"{name} has a value for each class. Name a metric with one.")

    def ranking(self, members: Sequence[Entry]) -> Ranking:
        """For one setting. Its runs may have another task, and other metrics, than the rest."""
        leads = self._leads(members) or self._leads(self.entries) or list(RELEASED)
        names = [self.ranks.name] if self.ranks.name else leads
        personal = any(entry.tuned or entry.summary.personalizes for entry in self.entries)
        kinds = [self.ranks.kind] if self.ranks.kind else MODELS[:: -1 if personal else 1]
        known = [
            (kind, name)
            for name in names
            for kind in kinds
            if any(entry.figures.get(f"{kind}_{name}") is not None for entry in self.entries)
        ]
        if not (known or all(own.stopped or keeps_secret(own.config) for own in self.entries)):
            raise InputError(
                f"No run has a {' or '.join(kinds)} {self.ranks.name or 'score'}. Check that they "
                "have data to be scored on, and `undefined` in their summary.json."
            )
        kind, name = known[0] if known else (kinds[0], names[0])
        metric = leads[0] if kind == RECORDED else name
        return Ranking(kind, name, metric, measures_of(self.metrics, metric, self.recorded))

    def selecting(self, members: Sequence[Entry]) -> dict[str, Measure]:
        """The figures that may choose among values, the first of them that the runs have."""
        kind = self.selects.kind or "validation"
        names = [self.selects.name] if self.selects.name else self._leads(members) or ["loss"]
        measures = measures_of(self.metrics, "loss", self.recorded)
        return {f"{kind}_{name}": measures[f"{kind}_{name}"] for name in names}

    def _leads(self, entries: Sequence[Entry]) -> list[str]:
        """The metrics that can rank all of these runs, in their order."""
        lists = [list(own.summary.scored) for own in entries if own.summary.scored]
        return [
            name
            for name in dict.fromkeys([*self.leads, *max(sorted(lists), key=len)] if lists else ())
            if name in self.metrics and self.metrics[name].better
            if all(name in own for own in lists)
        ]
