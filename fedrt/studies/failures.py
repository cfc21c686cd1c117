"""Tells a seed that diverged, or collapsed to chance, from one that learned."""

from fedrt.results.metrics import mean
from fedrt.studies.figures import Entry
from fedrt.studies.runs import Client

# As shares of the way from chance to a perfect score.
ABOVE, BELOW, RECOVERED = 0.02, 0.1, 0.25
# A loss that is this many times that of chance, or of round 1, has blown up.
BLOWN_UP = 100
DIVERGED = "diverged"


def failure_of(entry: Entry, figure: str) -> str | None:
    """Why this seed cannot count toward a mean of `figure`, if it cannot."""
    if entry.stopped:
        return entry.stopped
    losses = [abs(own.train_loss) for own in entry.run.rounds if own.train_loss]
    if losses and losses[-1] > BLOWN_UP * max(losses[0], 1):
        return f"{DIVERGED} to a training loss of {losses[-1]:.3g}"
    if figure.startswith("global") or not (entry.tuned or entry.summary.personalizes):
        return _global_failure(entry)
    return _personal_failure(entry)


def _global_failure(entry: Entry) -> str | None:
    summary, loss = entry.summary, entry.summary.final_loss
    if loss is None and any(record.test_loss is not None for record in entry.run.rounds):
        return f"{DIVERGED} to a loss that is not finite"
    last = _at_chance(entry, summary.final_accuracy, loss)
    return last or _at_chance(entry, summary.global_accuracy, loss)


def _personal_failure(entry: Entry) -> str | None:
    tested = [client for client in entry.run.clients if client.test_size and not client.newcomer]
    if 0 < len(entry.scores("loss")) < len(tested):
        return f"{DIVERGED} to a loss that is not finite"
    accuracy, loss = (entry.figures[f"personalized_{own}"] for own in ("accuracy", "loss"))
    # A dead network still learns its client's commonest class, which under skew scores well.
    gaps = [
        (score - chance, 100 - chance)
        for client in tested
        if (score := entry.score(client, "accuracy")) is not None
        and (chance := _clients_chance(entry, client)) is not None
    ]
    above, below = (sum(max(sign * gap, 0) for gap, _ in gaps) for sign in (1, -1))
    room = sum(room for _, room in gaps)
    if not _beats(loss, mean(client.chance_loss for client in tested)):
        if above < ABOVE * room and below < BELOW * room:
            return f"collapsed to its clients' commonest classes, at {accuracy:.1f}%"
        if above < RECOVERED * room and _global_failure(entry):
            return f"collapsed with its global model, at {accuracy:.1f}%"
    return _at_chance(entry, accuracy, loss)


def _at_chance(entry: Entry, accuracy: float | None, loss: float | None) -> str | None:
    """With a rare class, a model may learn and still never give that answer. Its loss shows it."""
    chance, chance_loss = entry.summary.chance_accuracy, entry.summary.chance_loss
    if _beats(loss, chance_loss):
        return None
    if accuracy is None:
        if loss is None or not chance_loss or chance is not None:
            return None
        how = DIVERGED if loss > BLOWN_UP * chance_loss else "collapsed"
        return f"{how} to a loss of {loss:.3g}, where a constant has {chance_loss:.3g}"
    if chance is not None:
        collapsed = accuracy < chance + ABOVE * (100 - chance)
    else:
        # Format 1 has only the training labels. A constant answer scores one class's share.
        counts = [own.class_counts for own in entry.run.clients if own.class_counts]
        totals = [sum(column) for column in zip(*counts, strict=False)]
        shares = (100 * total / sum(totals) for total in totals if total)
        collapsed = any(abs(accuracy - share) < ABOVE * (100 - share) for share in shares)
    return f"collapsed to chance, at {accuracy:.1f}%" if collapsed else None


def _beats(loss: float | None, chance: float | None) -> bool:
    return loss is not None and chance is not None and loss < (1 - ABOVE) * chance


def _clients_chance(entry: Entry, client: Client) -> float | None:
    held = sum(map(bool, client.class_counts or ()))
    if client.chance_accuracy is None and entry.config.get("partition.local_test") == "by_class":
        return 100 / held if held else None
    return client.chance_accuracy
