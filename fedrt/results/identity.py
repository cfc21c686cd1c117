"""What a run's results rest on besides its settings. The keys are stored, so they never change."""

Identity = dict[str, str]

CODE = "code:"
NAMES = {
    "data": "the data",
    "partition": "the saved partition",
    "rounds": "rounds, on which local.schedule depends",
    "devices": "the device profiles",
    "frozen": "the frozen weights",
}


def name_of(key: str) -> str:
    return f"the code in {key.removeprefix(CODE)}" if key.startswith(CODE) else NAMES[key]


def differences(first: Identity, second: Identity) -> str:
    return ", ".join(name_of(key) for key in first | second if first.get(key) != second.get(key))
