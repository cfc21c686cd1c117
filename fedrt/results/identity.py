"""What a run's results rest on besides its settings. The keys are stored, so they never change."""

from pathlib import Path

from fedrt.base.imports import digest_of

Identity = dict[str, str]

CODE, FILE = "code:", "file:"
NAMES = {
    "data": "the data",
    "split": "the split among the clients",
    "partition": "the saved partition",
    "rounds": "rounds, on which local.schedule depends",
    "devices": "the device profiles",
    "frozen": "the frozen weights",
}


def name_of(key: str) -> str:
    if key.startswith(CODE):
        return f"the code in {key.removeprefix(CODE)}"
    return NAMES.get(key) or key.removeprefix(FILE)


def differences(stored: Identity, present: Identity) -> str:
    """What a stored run lacks is unknown, not changed. A file that it read is looked at again."""

    def now(key: str) -> str | None:
        return digest_of(Path(key.removeprefix(FILE))) if key.startswith(FILE) else present.get(key)

    return ", ".join(name_of(key) for key, mark in stored.items() if now(key) != mark)
