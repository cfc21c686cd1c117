"""Carries a job to a rank that is started afresh, with the objects of a script or a notebook."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType

import cloudpickle

from fedrt.base import reads, references
from fedrt.base.errors import InputError
from fedrt.runtime.job import OF_CODE, Job


@dataclass(frozen=True)
class Shipment:
    """It goes from a launcher to its own children, through a pipe, and is never stored."""

    sources: list[str]
    """The users' files or modules that it needs. Those of earlier runs may no longer import."""
    folders: list[str]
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
        files = references.FILES.items()
        sources = [str(path) for path, module in files if module.__name__.encode() in config]
        if isinstance(method := job.config.algorithm.name, str) and references.is_reference(method):
            sources.append(references.spell(method).rpartition(":")[0])
        return Shipment(sources, references.search_order(), config, job.notes, reads.READS)

    def open(self) -> Job:
        """The data is mapped from the cache again, not copied."""
        # A sweep's lane still holds the code of its earlier runs.
        references.forget_edited()
        references.search_in_order(self.folders)
        for source in self.sources:
            references.load(source)
        # Each import from a file, the data's too, puts that file's neighbours first.
        references.search_in_order(self.folders)
        config, of_code = cloudpickle.loads(self.config)
        job = Job.load(config, notes=self.notes)
        references.search_in_order(self.folders)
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
