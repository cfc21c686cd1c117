"""Tells a seed that diverged, or collapsed to chance, from one that learned."""

import math
from collections.abc import Sequence

from fedrt.results.metrics import ALWAYS, mean
from fedrt.studies.figures import Entry
from fedrt.studies.runs import Client, Scored

# As shares of the way from chance to a perfect score.
ABOVE, BELOW, RECOVERED = 0.02, 0.1, 0.25
# A loss that is this many times that of chance, or of round 1, has blown up.
BLOWN_UP = 100
DIVERGED = "diverged"


def failure_of(entry: Entry, kind: str, metric: str) -> str | None:
    """Why this seed cannot count toward a mean of that kind of model's metric, if it cannot."""
    if entry.stopped:
        return entry.stopped
    losses = [abs(own.train_loss) for own in entry.run.kept_rounds if own.train_loss]
    if losses and losses[-1] > BLOWN_UP * max(losses[0], 1):
        return f"{DIVERGED} to a training loss of {losses[-1]:.3g}"
    shared = kind == "global" or not (entry.tuned or entry.summary.personalizes)
    failure = _global_failure if shared else _personal_failure
    causes = [failure(entry, name) for name in _witnesses(entry, metric) or [None]]
    return causes[0] if all(causes) else None


def _witnesses(entry: Entry, metric: str) -> Sequence[str | None]:
    """The metrics that are held against chance, beside the loss. Any one can clear a model."""
    summary = entry.summary
    known = [
        name
        for name in dict.fromkeys([metric, summary.fairness_metric, *summary.scored])
        if name != "loss" and name in summary.scored and summary.scored[name].better
        # Format 1 has no chance level, but its training labels tell one.
        if summary.scores.get(f"chance_{name}") is not None or _counts_hits(entry, name)
    ]
    if summary.scores.get("chance_loss") is not None:
        return known[:1]
    # Alone, the others could condemn a model that was trained for the one that ranks.
    return known if metric in known else []


def _global_failure(entry: Entry, name: str | None) -> str | None:
    scores = entry.summary.scores
    loss = scores.get("final_loss")
    if loss is None and any(own.figures["global_loss"] is not None for own in entry.run.rounds):
        return f"{DIVERGED} to a loss that is not finite"
    last = _at_chance(entry, name, scores.get(f"final_{name}"), loss)
    return last or _at_chance(entry, name, scores.get(f"global_{name}"), loss)


def _personal_failure(entry: Entry, name: str | None) -> str | None:
    tested = [client for client in entry.members if client.test_size]
    all_evaluated = entry.config["clients"] <= entry.config.get("eval.clients", math.inf)
    if all_evaluated and 0 < len(entry.scores("loss")) < len(tested):
        return f"{DIVERGED} to a loss that is not finite"
    value, loss = (entry.figures.get(f"personalized_{own}") for own in (name, "loss"))
    constants = mean(client.scores.get("chance_loss") for client in tested)
    if name and value is not None and not _beats(loss, constants):
        scored = entry.summary.scored[name]
        # A dead network still learns its client's commonest class, which under skew scores well.
        gaps = [
            (scored.better * (score - chance), _room(scored, chance))
            for client in tested
            if (score := entry.score(client, name)) is not None
            and (chance := _clients_chance(entry, name, client)) is not None
        ]
        above, below = (sum(max(sign * gap, 0) for gap, _ in gaps) for sign in (1, -1))
        room = sum(room for _, room in gaps)
        if above < ABOVE * room and below < BELOW * room:
            return f"collapsed to its clients' commonest classes, {_at(entry, name, value)}"
        if above < RECOVERED * room and _global_failure(entry, name):
            return f"collapsed with its global model, {_at(entry, name, value)}"
    return _at_chance(entry, name, value, loss)


def _at_chance(
    entry: Entry, name: str | None, value: float | None, loss: float | None
) -> str | None:
    """With a rare class, a model may learn and still never give that answer. Its loss shows it."""
    chance, chance_loss = (entry.summary.scores.get(f"chance_{own}") for own in (name, "loss"))
    if _beats(loss, chance_loss):
        return None
    if name is None:
        if loss is None or not chance_loss:
            return None
        how = DIVERGED if loss > BLOWN_UP * chance_loss else "collapsed"
        return f"{how} to a loss of {loss:.3g}, where a constant has {chance_loss:.3g}"
    if value is None:
        return None
    scored = entry.summary.scored[name]
    if chance is not None and (chance_loss is not None or name != ALWAYS):
        collapsed = scored.better * (value - chance) < ABOVE * _room(scored, chance)
    else:
        # A constant answer scores one class's share. A loss that favours rare ones may score less.
        counts = [own.class_counts for own in entry.run.clients if own.class_counts]
        totals = [sum(column) for column in zip(*counts, strict=False)]
        shares = [100 * total / sum(totals) for total in totals if total]
        shares += [] if chance is None else [chance]
        collapsed = any(abs(value - share) < ABOVE * (100 - share) for share in shares)
    return f"collapsed to chance, {_at(entry, name, value)}" if collapsed else None


def _room(scored: Scored, chance: float) -> float:
    """From chance to a perfect score."""
    return abs(chance - (0 if not scored.higher else 100 if scored.unit == "%" else 1))


def _counts_hits(entry: Entry, name: str) -> bool:
    return name == ALWAYS and entry.summary.task == "classes"


def _at(entry: Entry, name: str, value: float) -> str:
    return (
        f"at {value:.1f}%" if entry.summary.scored[name].unit == "%" else f"at {name} {value:.3g}"
    )


def _beats(loss: float | None, chance: float | None) -> bool:
    return loss is not None and chance is not None and loss < (1 - ABOVE) * chance


def _clients_chance(entry: Entry, name: str, client: Client) -> float | None:
    chance, held = client.scores.get(f"chance_{name}"), sum(map(bool, client.class_counts or ()))
    by_class = entry.config.get("partition.local_test") == "by_class"
    return (
        100 / held if chance is None and by_class and held and _counts_hits(entry, name) else chance
    )
