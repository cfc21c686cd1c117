"""fedrt with its defaults: real processes, and every client's download and upload really sent."""

import json
import sys
import tempfile

from workload import SETTINGS, announce

import fedrt


def on_round(record):
    if record["round"] <= SETTINGS["rounds"]:
        print("SECONDS", json.dumps(record["seconds"]))
        announce(record["accuracy"])


if __name__ == "__main__":
    settings = SETTINGS | dict(argument.split("=") for argument in sys.argv[1:])
    # One more round keeps the ranks alive while their memory is read.
    settings["rounds"] += 1
    with tempfile.TemporaryDirectory() as folder:
        fedrt.run(**settings, out=f"{folder}/run", quiet=True, on_round=on_round)
