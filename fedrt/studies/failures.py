"""Tells a seed that diverged, or collapsed to chance, from one that learned."""

from fedrt.studies.figures import Entry
from fedrt.studies.runs import Client

# As shares of the way from chance to 100%.
ABOVE, BELOW = 0.02, 0.1


def failure_of(entry: Entry, figure: str) -> str | None:
    """Why this seed cannot count toward a mean of `figure`, if it cannot."""
    if entry.stopped:
        return entry.stopped
    summary = entry.summary
    if not figure.startswith("global") and (entry.tuned or summary.personalizes):
        return _personal_failure(entry)
    tested = any(record.test_loss is not None for record in entry.run.rounds)
    if tested and summary.final_loss is None:
        return "diverged to a loss that is not finite"
    return _at_chance(entry, summary.final_accuracy) or _at_chance(entry, summary.global_accuracy)


def _personal_failure(entry: Entry) -> str | None:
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
