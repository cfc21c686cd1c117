"""Carries a job to a rank that is started afresh, with the objects of a script or a notebook."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import cloudpickle

from fedrt.base import reads, references
from fedrt.base.errors import InputError
from fedrt.runtime.job import OF_CODE, Job


@dataclass(frozen=True)
class Shipment:
    """It goes from a launcher to its own children, through a pipe, and is never stored."""

    files: list[Path]
    config: bytes
    """With what the job knows of its code: a copy of a script's class has another digest."""
    notes: tuple[str, ...]
    read: list[reads.Read]

    @staticmethod
    def of(job: Job) -> "Shipment":
        try:
            config = cloudpickle.dumps((job.config, {name: getattr(job, name) for name in OF_CODE}))
        except Exception as error:
            raise InputError(
                f"An object from Python cannot reach the workers ({references.describe(error)}). "
                "Name it as file.py:name, or set workers=0, and in a sweep parallel=1."
            ) from error
        return Shipment(list(references.FILES), config, job.notes, reads.READS)

    def open(self) -> Job:
        """The data is mapped from the cache again, not copied."""
        for path in filter(Path.is_file, self.files):
            references.import_file(path)
        config, of_code = cloudpickle.loads(self.config)
        job = Job.load(config, notes=self.notes)
        vars(job).update(of_code)
        if job.code.identity:
            reads.listen()
        reads.note(self.read)
        return job


@contextlib.contextmanager
def main_hidden() -> Iterator[None]:
    """Otherwise a spawned process runs the caller's script again."""
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main
