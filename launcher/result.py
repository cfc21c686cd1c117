"""A run folder, from Python."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from fedrt.base.errors import InputError, unknown
from fedrt.base.inputs import by_row, call_model, each_input, logits_of, map_inputs
from fedrt.base.references import forget_edited
from fedrt.base.streams import seeded
from fedrt.base.toml import Layer
from fedrt.data import Dataset, Examples, queries
from fedrt.data.raw import Array
from fedrt.engine.engine import CPU_TEST_BATCH
from fedrt.engine.feed import Feed
from fedrt.engine.judge import in_own_units
from fedrt.launcher.configure import configure
from fedrt.launcher.prepare import load_job
from fedrt.launcher.start import made_earlier, saved_layers
from fedrt.partitions import scaling
from fedrt.plugin.device import Predictions
from fedrt.plugin.weights import Weights
from fedrt.results.folder import RunFolder
from fedrt.results.stored import StoredRun
from fedrt.runtime.building import build_model, load_task
from fedrt.runtime.config import Config
from fedrt.runtime.coordinator import Coordinator
from fedrt.runtime.job import Job
from fedrt.runtime.ledger import Ledger
from fedrt.runtime.placement import repeatable
from fedrt.runtime.pool import Pool
from fedrt.runtime.store import Store
from fedrt.runtime.worker import Worker
from fedrt.tasks import Task

CPU = torch.device("cpu")
MAX_NAMED = 30


@dataclass(frozen=True)
class Result(StoredRun):
    """`rounds` and `clients` are lists of plain records, which `pandas.DataFrame` takes."""

    changes: Layer = field(default_factory=dict, repr=False)

    def model(self) -> nn.Module:
        """The final global model, in evaluation mode."""
        if self.summary["model_sha256"] is None:
            raise InputError(
                "This method has no global model. Use personal_model(client), or give predict or "
                "predictions a client."
            )
        forget_edited()
        module = build_model(self._config(), self._as_trained)
        path = self.folder / "model.safetensors"
        try:
            module.load_state_dict(safetensors.torch.load_file(path))
        except RuntimeError as error:
            raise InputError(
                f"{path} does not fit the model that the run's settings build today. Its data or "
                "code has changed, or this release reads the data otherwise: see CHANGELOG.md. "
                f"Load the weights into a module of your own. ({' '.join(str(error).split())})"
            ) from error
        return module.eval()

    def personal_model(self, client: int | str) -> nn.Module:
        """The model behind a client's scores, fine-tuning included, from the last checkpoint.

        `client` is its number, or the name that the data gives it.
        """
        with self._restored() as coordinator:
            model = coordinator.evaluator.export(self._number(client))
            engine = coordinator.worker.engine
        members = [model] if isinstance(model, Weights) else model.members
        modules = [engine.architecture(own.architecture).instantiate(own) for own in members]
        if isinstance(model, Weights):
            return modules[0].eval()
        return MixtureModule(modules, model.shares, self._job.task).eval()

    def predictions(self, client: int | str | None = None) -> Predictions:
        """The global model on the test set, or a client's model on its own test examples."""
        job = self._job
        if client is None:
            if job.identity["data"] != self.summary["identity"]["data"]:
                raise InputError(
                    f"The data has changed since {self.folder} was trained, so this is not its "
                    "test set. Put the data back, or use predict(rows)."
                )
            with repeatable(CPU, job.config):
                engine, rows = job.engine(CPU), job.test_rows
                model = Weights.of(self.model(), engine.architecture("").layout)
                found = engine.predict(model, engine.test_data, rows)
        else:
            with self._restored() as coordinator:
                engine, number = coordinator.worker.engine, self._number(client)
                rows = job.partition.rows(number, "test")
                found = engine.predict(coordinator.evaluator.export(number), engine.test_data, rows)
        outputs, labels = (
            in_own_units(v, job.dataset.transform) for v in (found.logits, found.labels)
        )
        labels = labels.reshape(outputs.shape) if job.task.kind == "values" else labels
        if "scale" in job.dataset.transform.get("target", {}):
            units = scaling.units_of_tests(job.dataset, job.partition, job.tests_apart)[:, rows]
            outputs, labels = _in_units(outputs, units), _in_units(labels, units)
        return replace(found, logits=outputs, labels=labels)

    def predict(self, rows: Any, client: int | str | None = None) -> Tensor:
        """The outputs of the global model, or of a client's, with a row for each raw row.

        The rows are as the training data had them, and need no labels.
        """
        module = self.model() if client is None else self.personal_model(client)
        config = self._config()
        dataset = self._as_trained if self.transform else self._job.dataset
        transform = dataset.transform
        if dataset.vocabulary and not (config.model.sizes_itself or config.data.vocabulary):
            # The user's model may know tokens that its training data lacked.
            dataset = replace(dataset, transform=transform | {"vocabulary": 2**31})
        inputs = queries.encode(rows, dataset, config.data)
        if config.data.scale == "pooled":
            return in_own_units(_outputs(module, inputs, dataset, config), transform)
        if client is None:
            raise InputError(
                "Under data.scale=client, each client's own training rows standardise its numbers. "
                "Say whose rows these are: predict(rows, client=...)."
            )
        job = self._job
        if not len(own := job.partition.rows(self._number(client), "train")):
            raise InputError(f"Client {client} has no training rows to scale by. Choose another.")
        outputs = _outputs(module, scaling.scale_like(inputs, job.dataset, own), dataset, config)
        if "target" in transform:
            return _in_units(outputs, scaling.units_like(job.dataset, own))
        return outputs

    def _config(self) -> Config:
        return configure(saved_layers(self.folder, self.changes))

    @cached_property
    def _as_trained(self) -> Dataset:
        """The data is read only where the transform does not tell the model's sizes."""
        config, transform = self._config(), self.transform
        with made_earlier(self.folder):
            dataset = queries.stand_in(transform, config.data)
            dataset = dataset or queries.as_trained(load_task(config)[1], transform)
        return replace(dataset, width=self.summary["outputs"])

    def _number(self, client: int | str) -> int:
        if isinstance(client, str):
            numbers = {row["name"]: row["client"] for row in self.clients}
            if client not in numbers:
                raise unknown("client", client, list(numbers)[:MAX_NAMED])
            return int(numbers[client])
        if not 0 <= client < self._job.partition.clients:
            raise InputError(
                f"The clients are 0 to {self._job.partition.clients - 1}, not {client}."
            )
        return client

    @cached_property
    def _job(self) -> Job:
        layers = saved_layers(self.folder, self.changes)
        with made_earlier(self.folder):
            return load_job(layers)

    @contextlib.contextmanager
    def _restored(self) -> Iterator[Coordinator]:
        config = self._job.config
        with tempfile.TemporaryDirectory() as scratch, repeatable(CPU, config):
            store = Store(Path(scratch, "spill"), int(config.state.cache_mb * 1e6))
            pool = Pool(Worker(self._job, CPU), [0], None, Ledger(CPU, None))
            coordinator = Coordinator(pool, RunFolder(self.folder), store)
            with contextlib.closing(store):
                if coordinator.restore() != self.summary["rounds"]:
                    raise InputError(
                        f"{self.folder} has no whole checkpoint of its last round. "
                        f"Make one with: {coordinator.folder.resume_command} checkpoint.every=1"
                    )
                yield coordinator


class MixtureModule(nn.Module):
    """Gives logits of the mixed probabilities, or the mixed outputs where they are no logits."""

    shares: Tensor

    def __init__(self, members: list[nn.Module], shares: list[float], task: Task) -> None:
        super().__init__()
        self.members, self.task = nn.ModuleList(members), task
        self.register_buffer("shares", torch.tensor(shares))

    def forward(self, *inputs: Tensor, **named: Tensor) -> Tensor:
        outputs = [logits_of(member(*inputs, **named)) for member in self.members]
        return self.task.mix(outputs, self.shares.to(outputs[0]))


@torch.no_grad()
def _outputs(module: nn.Module, inputs: Any, dataset: Dataset, config: Config) -> Tensor:
    dtype = next(own.dtype for own in module.parameters() if own.requires_grad)

    def tensor(stored: Array) -> Tensor:
        if dataset.as_given:
            return torch.tensor(stored, dtype=dtype if stored.dtype.kind == "f" else None)
        feed = Feed(dataset, Examples(stored, np.zeros(len(stored))), CPU, dtype, False)
        return feed.table.convert(feed.table.stored, None)

    def outputs(rows: slice) -> Tensor:
        batch = map_inputs(lambda own: tensor(np.ascontiguousarray(own[rows])), inputs)
        return by_row(call_model(module, batch), len(each_input(batch)[0]))

    size = config.eval.batch_size or CPU_TEST_BATCH
    starts = range(0, len(each_input(inputs)[0]), size)
    with seeded(config.seed, "predict"):
        return torch.cat([outputs(slice(at, at + size)) for at in starts])


def _in_units(values: Tensor, units: Array) -> Tensor:
    centre, spread = torch.from_numpy(units).unbind()
    return (values.reshape(len(values), units.shape[2]) * spread + centre).reshape(values.shape)
