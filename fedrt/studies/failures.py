"""Tells a seed that diverged, or collapsed to chance, from one that learned."""

from collections.abc import Sequence

from fedrt.studies.figures import Entry
from fedrt.studies.runs import Client

# As shares of the way from chance to 100%.
ABOVE, BELOW = 0.02, 0.1


def failures_among(entries: Sequence[Entry], figure: str) -> dict[Entry, str]:
    """Those of one row's seeds that cannot count toward a mean, each with the reason."""
    finished = [entry for entry in entries if not entry.stopped]
    ranking, other = ([find(e) for e in finished] for find in (_global_failure, _personal_failure))
    if not figure.startswith("global") and any(map(_personalizes, finished)):
        ranking, other = other, ranking
    # The model that does not rank counts too, unless it is of no use under any seed.
    causes = [
        first or (not all(other) and second) for first, second in zip(ranking, other, strict=True)
    ]
    found = dict(zip(finished, causes, strict=True))
    return {entry: cause for entry in entries if (cause := entry.stopped or found[entry])}


def _personalizes(entry: Entry) -> bool:
    return entry.tuned or entry.summary.personalizes


def _global_failure(entry: Entry) -> str | None:
    summary = entry.summary
    tested = any(record.test_loss is not None for record in entry.run.rounds)
    if tested and summary.final_loss is None:
        return "diverged to a loss that is not finite"
    return _at_chance(entry, summary.final_accuracy) or _at_chance(entry, summary.global_accuracy)


def _personal_failure(entry: Entry) -> str | None:
    if not _personalizes(entry):
        return None
    tested = [client for client in entry.run.clients if client.test_size and not client.newcomer]
    if 0 < len(entry.scores("loss")) < len(tested):
        return "diverged to a loss that is not finite"
    # A dead network still learns its client's commonest class, which under skew scores well.
    gaps = [
        (accuracy - chance, 100 - chance)
        for client in tested
        if (accuracy := entry.score(client, "accuracy")) is not None
        and (chance := _clients_chance(entry, client)) is not None
    ]
    above, below = (sum(max(sign * gap, 0) for gap, _ in gaps) for sign in (1, -1))
    room, accuracy = sum(room for _, room in gaps), entry.figures["personalized_accuracy"]
    if above < ABOVE * room and below < BELOW * room:
        return f"collapsed to its clients' commonest classes, at {accuracy:.1f}%"
    return _at_chance(entry, accuracy)


def _at_chance(entry: Entry, accuracy: float | None) -> str | None:
    if accuracy is None:
        return None
    if (chance := entry.summary.chance_accuracy) is not None:
        collapsed = accuracy < chance + ABOVE * (100 - chance)
    else:
        # Format 1 has only the training labels. A constant answer scores one class's share.
        counts = [own.class_counts for own in entry.run.clients if own.class_counts]
        totals = [sum(column) for column in zip(*counts, strict=False)]
        shares = (100 * total / sum(totals) for total in totals if total)
        collapsed = any(abs(accuracy - share) < ABOVE * (100 - share) for share in shares)
    return f"collapsed to chance, at {accuracy:.1f}%" if collapsed else None


def _clients_chance(entry: Entry, client: Client) -> float | None:
    held = sum(map(bool, client.class_counts or ()))
    if client.chance_accuracy is None and entry.config.get("partition.local_test") == "by_class":
        return 100 / held if held else None
    return client.chance_accuracy
