"""The end of a run: the last evaluation, and the files that hold the results."""

import hashlib
import itertools
import platform
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import numpy as np

from fedrt.engine.feed import Rows
from fedrt.results import metrics
from fedrt.results.hardware import describe_hardware
from fedrt.results.versions import migrate_record
from fedrt.runtime.assessment import UNDEFINED
from fedrt.runtime.job import Job, versions
from fedrt.runtime.personalizing import closing_costs
from fedrt.runtime.placement import Placement
from fedrt.runtime.store import Key, Store
from fedrt.scoring import Tally

if TYPE_CHECKING:
    from fedrt.runtime.coordinator import Coordinator

PICTURED_CLASSES, PICTURED_CLIENTS = 200, 500
# A user's metric may fail in other words for each client.
MOST_REASONS = 20


def conclude(
    coordinator: "Coordinator",
    placement: Placement,
    rounds: int,
    test: Tally | None,
    settle: Callable[[], dict[str, Any]],
) -> dict[str, Any]:
    """`rounds` is how many ran. The coordinator holds the models that are kept."""
    job, store, folder = coordinator.job, coordinator.store, coordinator.folder
    config, evaluator, engine = job.config, coordinator.evaluator, coordinator.worker.engine
    server, privacy = coordinator.server, job.privacy
    visits = server.evaluation_visits = []
    members = evaluator.assess(evaluator.clients(), test)
    server.evaluation_visits = None
    newcomers = evaluator.assess(evaluator.clients(newcomers=True))
    final = metrics.of_round(*evaluator.verdict(test) if test else ())
    closing = settle()

    module = evaluator.global_module()
    folder.write_transform(job.scaled.transform)
    model_sha256 = None if module is None else folder.write_model(module)
    seen = {key.number for key in store.keys("tally")}
    scores, judge = members | newcomers, evaluator.judge
    names, clients = list(judge.described), sorted(seen | scores.keys())
    stopping = coordinator.stopping
    window = job.window(rounds)[:-1] if test and not stopping.kept_round else range(0)
    tested = [migrate_record(store.recall(Key("round", n))) for n in filter(job.tests, window)]
    undefined = _undefined(final, [own.pop(UNDEFINED, {}) for own in scores.values()])
    undefined += stopping.undefined()
    folder.write_clients(names, (_client_row(coordinator, c, scores.get(c, {})) for c in clients))

    setup, links = store.recall(Key("setup")), coordinator.pool.links
    summary = {
        "algorithm": config.algorithm.model_dump()["name"],
        "personalizes": evaluator.personalizes,
        "rounds": rounds,
        **stopping.summary(rounds),
        "task": job.task.kind,
        "outputs": job.dataset.outputs,
        "scored": judge.described,
        **metrics.over_rounds(names, [*tested, final]),
        **metrics.over_clients(names, members.values(), newcomers.values()),
        "fairness_metric": judge.usual,
        **metrics.fairness(
            (own[judge.usual] for own in members.values()), judge.described[judge.usual]["higher"]
        ),
        "undefined": undefined,
        "clients": {
            "total": job.partition.clients,
            "newcomers": job.partition.clients - job.members,
            "evaluated": len(scores),
            "evaluated_subset": len(scores) < job.partition.clients,
            "without_training_data": len(job.partition.empty),
            "without_test_data": sum(own["loss"] is None for own in scores.values()),
            "never_sampled": job.members
            - sum(store.recall(Key("tally", client))[0] > 0 for client in seen),
        },
        "simulated_seconds": server.now if server.clock else None,
        "epsilon": privacy and privacy.spent(job.cohort / job.population, rounds),
        "delta": privacy and privacy.delta,
        "noise": privacy and ("secret" if job.config.keeps_secret else "public"),
        "public_test": job.public_test,
        **_chance(coordinator, job.test_rows),
        "split_sha256": job.identity["split"],
        "model_sha256": model_sha256,
        "state_sha256": _state_digest(store),
        **coordinator.conditions(),
        **metrics.totals(itertools.chain([setup], store.notes("round"))),
        "setup": setup,
        **closing_costs(visits, job.fleet, len(placement.trainers)),
        "final_evaluation": closing,
        "engine": config.engine.model_dump() | {"flush_denormal": True},
        "parameters": engine.architecture("").layout.parameters.size,
        "placement": asdict(placement),
        "dropped_messages": links.hub.dropped if links else 0,
        "hardware": describe_hardware(placement.seats[-1].device != "cpu"),
        "versions": versions() | {"python": platform.python_version()},
        "identity": coordinator.observed(job.identity),
        "model_code": job.model_code,
        "notes": [*job.notes, *undefined, *_caveats(job, rounds, len(window), len(tested))],
    }
    return folder.write_summary(summary)


def _client_row(coordinator: "Coordinator", client: int, scores: metrics.Scores) -> dict[str, Any]:
    job = coordinator.job
    rounds, down, up = coordinator.store.recall(Key("tally", client), (0, 0, 0))
    tests = job.partition.rows(client, "test")
    return scores | {
        "client": client,
        "name": job.partition.name(client),
        "train_size": job.partition.size(client),
        "test_size": len(tests),
        "rounds": rounds,
        "payload_down": down,
        "payload_up": up,
        "newcomer": int(client >= job.members),
        "class_counts": _class_counts(job, client),
        **(_chance(coordinator, tests) if scores else {}),
    }


def _undefined(last: dict[str, Any], clients: list[dict[str, str]]) -> list[str]:
    """A note for each reason why a metric is null."""
    counts = Counter(pair for own in clients for pair in own.items())
    return [
        f"The global model's {name} is undefined, because {reason}."
        for name, reason in last.get("undefined", {}).items()
    ] + [
        f"{name} is undefined for {count:,} of {len(clients):,} clients, because {reason}. "
        "Means leave them out."
        for (name, reason), count in counts.most_common(MOST_REASONS)
    ]


def _caveats(job: Job, rounds: int, window: int, tested: int) -> list[str]:
    """On figures that a choice of the last or the kept round affects."""
    notes = []
    if tested < window:
        notes.append(
            f"The run stopped early, so only {tested + 1} of the {window + 1} rounds in "
            "eval.window were tested. The global figures average those."
        )
    if job.privacy and (rounds < job.config.rounds or job.config.keep == "best"):
        notes.append(
            f"Epsilon covers the noise of the {rounds:,} rounds that ran. It does not cover the "
            "choice of a round by what the run showed."
        )
    return notes


def _chance(coordinator: "Coordinator", rows: Rows) -> metrics.Scores:
    """The scores of the best constant answer on these test rows. A user's loss has none."""
    job, engine = coordinator.job, coordinator.worker.engine
    is_known = len(rows) and not job.dataset.outlined
    found = job.task.chance(job.scaled.test.labels, rows) if is_known else {}
    scores = {name: found.get(name) for name in (metrics.ALWAYS, *engine.judge.described)}
    scores["loss"] = found.get(engine.loss.criterion.name)
    return {f"chance_{name}": value for name, value in scores.items()}


def _class_counts(job: Job, client: int) -> list[int] | None:
    """As much as a picture of the partition can show."""
    classes = job.labelled.classes
    if classes is None or classes > PICTURED_CLASSES or client >= PICTURED_CLIENTS:
        return None
    labels = job.labelled.train.labels[job.partition.rows(client, "train")]
    counts: list[int] = np.bincount(labels, minlength=classes).tolist()
    return counts


def _state_digest(store: Store) -> str:
    digest = hashlib.sha256()
    for key in (Key("server"), *store.keys("client")):
        if entry := store.read(key):
            digest.update(f"{key.kind} {key.number}".encode() + entry.header)
            digest.update(entry.buffer.numpy().data)
    return digest.hexdigest()
