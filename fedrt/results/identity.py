"""What a run's results rest on besides its settings. The keys are stored, so they never change."""

from pathlib import Path

from fedrt.base.imports import digest_of

Identity = dict[str, str]

CODE, FILE, VALUE = "code:", "file:", "value:"
_AT = " -> "
EARLIER_RELEASE = (
    " An earlier release made this run, and this one may read the same files otherwise. "
    "CHANGELOG.md says how, and where data.classes or data.bits=16 brings the old reading back."
)
NAMES = {
    "data": "the data",
    "normalisation": "the normalisation of the inputs",
    "split": "the split among the clients",
    "partition": "the saved partition",
    "rounds": "rounds, on which local.schedule depends",
    "devices": "the device profiles",
    "frozen": "the frozen weights",
}


def name_of(key: str) -> str:
    if key.startswith(CODE):
        return f"the code in {key.removeprefix(CODE)}"
    if key.startswith(VALUE):
        return f"the value of {key.removeprefix(VALUE)}"
    return NAMES.get(key) or key.removeprefix(FILE).partition(_AT)[0]


def file_key(name: Path, place: Path) -> str:
    """A name from the working directory holds in a copy of the project too."""
    return f"{FILE}{place}" if name.is_absolute() else f"{FILE}{name}{_AT}{place}"


def differences(stored: Identity, present: Identity) -> str:
    """What a stored run lacks is unknown, not changed. A file that it read is looked at again."""

    def now(key: str) -> str | None:
        if not key.startswith(FILE):
            return present.get(key)
        return next(filter(None, map(digest_of, map(Path, key[len(FILE) :].split(_AT)))), None)

    return ", ".join(name_of(key) for key, mark in stored.items() if now(key) != mark)


def release_hint(stored: Identity, present: Identity) -> str:
    """A sentence for a run of format 1, which alone lacks a split's digest, if its data differs."""
    is_same = all(stored.get(key) in (None, present[key]) for key in ("data", "normalisation"))
    return "" if "split" in stored or is_same else EARLIER_RELEASE
