"""What a reader must know before trusting a comparison: warnings, and the reporting checklist."""

import shlex
import statistics
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from fedrt.launcher.settings import under
from fedrt.results import metrics
from fedrt.results.identity import CODE
from fedrt.results.stored import resume_command
from fedrt.studies.comparison import VERSION, Comparison
from fedrt.studies.criteria import Criteria
from fedrt.studies.figures import Entry
from fedrt.studies.keys import INCIDENTAL, METHODS_OWN, assignment, counted, shapes_experiment, show
from fedrt.studies.recipe import THRESHOLDS, Situation, level_of, look_up
from fedrt.studies.rows import Search, Setting
from fedrt.studies.runs import RECORDED, Run, keeps_secret
from fedrt.studies.tables import Cell, Table

ENOUGH_SEEDS = 3
MAX_NAMED = 6


def warnings(comparison: Comparison) -> list[str]:
    """A warning that several settings share is given once."""
    places: dict[str, list[str]] = {}
    for setting in comparison.settings:
        for text in _warnings(setting, comparison):
            places.setdefault(text, []).append(setting.label)
    texts = [
        text if len(labels) == len(comparison.settings) else f"{text} (In {some(labels, '; ')}.)"
        for text, labels in places.items()
    ]
    if any(VERSION in setting.label for setting in comparison.settings):
        texts.append("Runs with equal settings met other data, splits or models, so stand apart.")
    if repeats := [str(run.folder) for run in comparison.repeats]:
        texts.append(f"Left out as repeats of another run's settings and seed: {some(repeats)}.")
    keys = {key for own in comparison.settings for row in own.rows for key in row.config}
    return texts + [
        f"select={key} names no setting of these runs, so nothing was chosen by it."
        for key in comparison.selected
        if key not in keys
    ]


def some(names: Iterable[str], separator: str = ", ") -> str:
    names = list(names)
    more = f" and {len(names) - MAX_NAMED:,} more" if len(names) > MAX_NAMED else ""
    return separator.join(names[:MAX_NAMED]) + more


def rescoring(run: Run, metrics: Iterable[str]) -> str:
    """What to do about a run that lacks some of these."""
    word = shlex.quote(f"eval.metrics=[{','.join(metrics)}]")
    return f"To score a run's final models again: {resume_command(run.folder)} {word}"


def _of_metrics(setting: Setting, criteria: Criteria) -> Iterator[str]:
    """Where a score is missing or partial, since a mean does not show that."""
    ranking, splits = setting.ranking, {"test": ""}
    if setting.searches or ranking.kind == "validation":
        splits["validation"] = "validation_"
    rows = {row.label: row.entries for row in setting.rows}
    for search in setting.searches:
        rows[search.method] = [entry for row in search.candidates for entry in row.entries]
    scored = [entry for entries in rows.values() for entry in entries if entry.summary.scored]
    given = list(dict.fromkeys(w for e in scored for w in e.run.config.get("eval.metrics") or ()))
    for name in dict.fromkeys([ranking.metric, *(n for e in scored for n in e.summary.scored)]):
        if lacking := [entry for entry in scored if name not in entry.summary.scored]:
            labels = [label for label, entries in rows.items() if {*entries} & {*lacking}]
            remedy = rescoring(lacking[0].run, given or [name])
            yield f"Runs of {some(labels)} were not scored by {name}. {remedy}"
        if sum(own.rpartition(":")[2] == name for own in given) > 1:
            yield f"The runs have different functions that are called {name}."
        if name not in criteria.metrics:
            continue
        if late := [label for label, own in rows.items() if any(_is_late(e, name) for e in own)]:
            yield (
                f"Runs of {some(late)} got {name} on a resume. Earlier rounds are missing from its "
                "curve, its costs to a target and its mean over the last rounds."
            )
        leads = any(name == next(iter(entry.summary.scored)) for entry in scored)
        if leads and not (criteria.metrics[name].better or criteria.ranks.name):
            yield (
                f"Nothing says whether a high or a low {name} is better. To rank by it, add "
                f"metric=max:{name} or metric=min:{name}."
            )
        for split, prefix in splits.items():
            gaps = {
                label: max((_undefined(entry, prefix, name) for entry in entries), default=0)
                for label, entries in rows.items()
            }
            if counts := [f"{n:,} under {label}" for label, n in gaps.items() if n]:
                yield (
                    f"{name} is undefined on some clients' {split} data, and means leave them "
                    f"out: up to {some(counts)}."
                )
    for search in setting.searches:
        ran = [row for row in search.candidates if row.entries]
        if passed := [row.label for row in ran if not row.by_seed(search.figure)]:
            yield f"{search.method} passed over {some(passed)}: it has no {search.measure.phrase}."
    figure = ranking.figure
    if unranked := [row.label for row in setting.rows if any(e.lacks(figure) for e in row.entries)]:
        yield f"Not ranked, since a seed has no {ranking.measure.phrase}: {some(unranked)}."


def _is_late(entry: Entry, name: str) -> bool:
    tested = (own.figures for own in entry.run.rounds if own.figures["global_loss"] is not None)
    return name in entry.summary.scored and any(f"global_{name}" not in own for own in tested)


def _undefined(entry: Entry, prefix: str, name: str) -> int:
    """For how many of the clients that were scored."""
    if name not in entry.summary.scored:
        return 0
    return max(len(entry.scores(f"{prefix}loss")) - len(entry.scores(prefix + name)), 0)


def _warnings(setting: Setting, comparison: Comparison) -> Iterator[str]:
    yield from _of_metrics(setting, comparison.criteria)
    for row in setting.rows:
        if row.departures:
            yield f"{row.label} has another model or split: {', '.join(row.departures)}."
        if failed := [f"seed {entry.seed} {cause}" for entry, cause in row.failures.items()]:
            count = f"{len(failed)} of {counted(len(row.attempts), 'seed')}"
            yield f"{row.label} failed under {count}: {some(failed, '; ').rstrip('.')}."
        cut = [e.summary.rounds for e in row.entries if e.summary.rounds < e.config["rounds"]]
        if cut and not row.config.get("stop.patience"):
            yield f"{row.label} was stopped early, after as few as {counted(min(cut), 'round')}."
        names = {n for e in row.attempts for n in e.summary.nondeterministic_operators or ()}
        if names:
            yield (
                f"{row.label} does not repeat bit for bit: PyTorch has no deterministic form of "
                f"{' and '.join(sorted(names))}."
            )
    if any(keeps_secret(row.config) for row in setting.rows):
        yield (
            "A private run shows only its global model's scores on a public test set. For all "
            "figures, simulate it with privacy.seed."
        )
    if few := sorted(row.label for row in setting.rows if len(row.entries) < ENOUGH_SEEDS):
        yield f"Under three seeds, so a difference may be chance: {some(few)}."
    if len({tuple(row.seeds) for row in setting.rows}) > 1:
        yield "The methods ran under different seeds, and so on different partitions and cohorts."
    studied = (key.removesuffix(".name") for key in (*comparison.selected, *comparison.varied))
    free = (*INCIDENTAL, *METHODS_OWN, *studied, "seed")
    for key in dict.fromkeys(key for row in setting.rows for key in row.config):
        usual = setting.usual(key)
        values = sorted((row.label, show(row.config.get(key))) for row in setting.rows)
        odd = [f"{value} for {label}" for label, value in values if value != show(usual)]
        if odd and not (under(key, free) or shapes_experiment(key)):
            yield f"Not comparable in {key}: it is {show(usual)}, but {some(odd)}."

    def differ(trait: Callable[[Entry], object]) -> bool:
        return len({str(trait(entry)) for entry in setting.entries}) > 1

    if differ(lambda entry: entry.summary.versions):
        yield "The runs used different versions of fedrt, PyTorch, NumPy or Python."
    shared = sorted(
        r.label for r in setting.rows if any(e.summary.shared_machine for e in r.entries)
    )
    if shared:
        yield f"Seconds are left out for runs that shared a machine: {some(shared)}."
    alone = (entry for entry in setting.entries if not entry.summary.shared_machine)
    if (
        len({str((e.summary.hardware, *map(e.config.get, ("workers", "device")))) for e in alone})
        > 1
    ):
        yield "Seconds are not comparable: the runs had different hardware or numbers of workers."
    if edited := sorted(row.label for row in setting.rows if _is_edited(row.entries)):
        yield f"The code changed between the seeds of {some(edited)}."
    if "local.lr" in comparison.varied:
        yield "Do not pick a learning rate by these test scores. Add select=local.lr."
    for search in setting.searches:
        for key in comparison.selected:
            if _at_an_end(search, key):
                chosen = assignment(key, search.chosen.config[key])
                yield f"{search.method} chose {chosen}, at an end of the values that were tried."


def _is_edited(entries: list[Entry]) -> bool:
    """A file of which an older run has no digest is unknown, not changed."""
    marks = {own for e in entries for own in e.summary.identity.items() if own[0].startswith(CODE)}
    return len(marks) > len(dict(marks))


def _at_an_end(search: Search, key: str) -> bool:
    tried = (row.config.get(key) for row in search.candidates)
    numbers = sorted({own for own in tried if isinstance(own, int | float)})
    # Nothing lies below a momentum or a weight decay of 0.
    ends = {numbers[0], numbers[-1]} - {0} if len(numbers) > 2 else ()
    return any(search.chosen.config.get(key) == end for end in ends)


def checklist(setting: Setting, comparison: Comparison) -> Table:
    """FedZoo-Bench's, filled in. Where methods differ, it states what most have."""
    usual, entries = setting.usual, setting.entries or setting.rows[0].attempts
    clients, cohort, partition = usual("clients"), usual("cohort"), str(usual("partition.name"))
    transform = next((entry.run.transform for entry in entries if entry.run.transform), {})
    counts = next((c.class_counts for c in entries[0].run.clients if c.class_counts), [])
    classes = len(counts) or len(transform.get("classes") or ())
    level = level_of(partition, usual("partition.alpha"), usual("partition.classes"), classes)
    rate, epochs = cohort / max(clients, 1), usual("local.epochs")
    data, rule = str(usual("data.name")), str(usual("partition.local_test"))
    advice = look_up(Situation(data, partition, level, epochs, clients, rate, rule))
    ranking = setting.ranking
    tested = "global" if ranking.kind == "global" else "personalized"
    fit = "unknown" if advice.approach is None else "yes" if advice.approach == tested else "no"
    fit = "likely" if fit == "yes" and advice.outside else fit
    seeds = min(len(row.entries) for row in setting.rows)
    kinds = {str(own.usual("partition.name")) for own in comparison.settings}
    window = counted(metrics.window(usual("eval.window"), cohort, usual("rounds")), "round")
    last = (
        "the round that was best on validation data"
        if usual("keep") == "best"
        else "the last round"
    )
    single = ranking.name == "loss" or usual("keep") == "best"
    metric = {
        "global": "on the whole test set, "
        + (f"after {last}" if single else f"as the mean of the last {window}"),
        "validation": f"on each client's validation set after {last}, as a plain mean",
        RECORDED: "at its last value",
    }.get(ranking.kind, f"on each client's test set after {last}, as a plain mean")
    steps = [f"{k} {show(transform[k])}" for k in ("divide_by", "mean", "std") if transform.get(k)]
    steps += [assignment(k, usual(k)) for k in ("data.crop_padding", "data.flip") if usual(k)]
    parameters = statistics.mode(entry.summary.parameters for entry in entries)
    path = usual("data.path")
    outside = " It lies outside the paper's tables." * bool(advice.outside)
    items = [
        (f"The setting rewards {tested} methods", fit, advice.headline + outside),
        ("Local epochs (E)", "yes", epochs),
        ("Sample rate (C)", "yes", f"{rate:.3g}, or {counted(cohort, 'client')} a round"),
        ("Clients (N)", "yes", clients),
        ("Rounds (T)", "yes", usual("rounds")),
        ("Partition and level", "yes", _partition(setting)),
        ("Dataset", "yes", f"{usual('data.name')}" + (f", {Path(str(path)).name}" if path else "")),
        ("Architecture", "yes", f"{usual('model.name')}, {parameters or 0:,} parameters"),
        ("Metric", "yes", f"{ranking.measure.title} {metric}"),
        (
            "Preprocessing",
            "yes" if transform else "unknown",
            ", ".join(steps) or ("none" if transform else "not recorded without a global model"),
        ),
        ("Learning-rate schedule", "yes", usual("local.schedule")),
        (
            "Initialisation",
            "yes",
            f"{usual('model.init')}; personal models {usual('personal_init')}",
        ),
        (
            "At least three runs",
            _yes(seeds >= ENOUGH_SEEDS),
            f"every method has at least {counted(seeds, 'seed')}",
        ),
        ("All hyperparameters", "yes", "in the next table, and in each run's config.toml"),
        ("Both partition types", _yes(kinds >= THRESHOLDS.keys()), ", ".join(sorted(kinds))),
    ]
    return Table(
        "Reporting checklist",
        "From FedZoo-Bench (Morafah, Wang and Lin).",
        ["Item", "Met", "Value"],
        [[Cell(item), Cell(met), Cell(show(value))] for item, met, value in items],
        labels=3,
    )


def hyperparameters(setting: Setting) -> Table:
    def words(entry: Entry) -> list[str]:
        hidden = (*INCIDENTAL, "seed", "algorithm.name", "data.path")
        return [assignment(*item) for item in entry.config.items() if not under(item[0], hidden)]

    own = {row.label: words(row.attempts[0]) for row in setting.rows}
    shared = [word for word in next(iter(own.values())) if all(word in w for w in own.values())]
    lines = {"All": shared} | {k: [w for w in v if w not in shared] for k, v in own.items()}
    rows = [[Cell(label), Cell(", ".join(line))] for label, line in lines.items() if line]
    return Table("Hyperparameters", "", ["Method", "Settings"], rows, labels=2)


def _partition(setting: Setting) -> str:
    keys = dict.fromkeys(k for r in setting.rows for k in r.config if k.startswith("partition."))
    values = {key.partition(".")[2]: setting.usual(key) for key in keys}
    name = show(values.pop("name", None))
    return ", ".join([name, *(assignment(k, v) for k, v in values.items() if v is not None)])


def _yes(met: bool) -> str:
    return "yes" if met else "no"
