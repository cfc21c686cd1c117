"""One process of a stage."""

import json
import sys
from pathlib import Path

from fedrt.doctor.findings import Journal
from fedrt.doctor.stages import MACHINE, Brief
from fedrt.launcher.lifeline import follow_parent, leave

if __name__ == "__main__":
    follow_parent(int(sys.argv[1]))
    from fedrt.doctor import links, machine

    brief = Brief(**json.loads(sys.argv[2]))
    (machine if brief.stage == MACHINE else links).examine(brief, Journal(Path(sys.argv[3])))
    leave(0)
