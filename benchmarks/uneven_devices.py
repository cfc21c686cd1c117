"""Runs the study of examples/uneven_devices.toml, or goes on with it, and keeps its results.

python benchmarks/uneven_devices.py cifar10.npz
"""

import argparse
from pathlib import Path

import fedrt
from fedrt.studies.plots import Plotter

HERE = Path(__file__).parent
TARGETS = (40, 45)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cifar10", type=Path)
    parser.add_argument("--runs", type=Path, default=Path("runs", "uneven"))
    options = parser.parse_args()
    study = HERE.parent / "examples" / "uneven_devices.toml"
    fedrt.sweep(study, data={"path": str(options.cifar10)}, out=options.runs)
    for target in TARGETS:
        report = fedrt.report(options.runs, metric="global", target=target)
        report.show()
        report.save(HERE / "results" / f"uneven_devices_{target}.csv")
    (setting,) = report.comparison.settings
    curves = Plotter(report.comparison).setting(setting)[0]
    curves.figure.savefig(HERE / "results" / "uneven_devices.png", dpi=100)


if __name__ == "__main__":
    main()
