"""Every setting of a run. The launcher fills it from presets, files and the command line."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field, SerializeAsAny, field_serializer, field_validator

from fedrt.base.options import Options, Part
from fedrt.base.references import is_reference, spell
from fedrt.data import Source
from fedrt.engine.options import EngineOptions
from fedrt.models import Model
from fedrt.partitions import Partitioner
from fedrt.plugin.algorithm import Algorithm
from fedrt.plugin.local import Local
from fedrt.scoring import metric_name
from fedrt.simulation.aggregation import Aggregation
from fedrt.simulation.attacks import Attack
from fedrt.simulation.compression import Compression
from fedrt.simulation.devices import Devices
from fedrt.simulation.privacy import Gaussian, Privacy
from fedrt.tasks import Task


class EvaluationOptions(Part):
    name: Literal["current", "last_local"] = "current"
    """A client is scored with the method's newest model for it, or as its last training left it."""
    metrics: list[Any] | None = None
    """Reported before the task's own: names such as `auc`, `file.py:name` for a function of outputs
    and labels, or torchmetrics objects. Reports rank by the first."""
    every: int = Field(1, ge=0)
    """Rounds between tests of the global model. Those in `eval.window` are always tested."""
    window: int | None = Field(None, ge=1)
    """`global_<metric>` is the mean over this many last rounds. By default that is the cohort's
    size, as in FedZoo-Bench, but at most a tenth of the run."""
    personal_every: int = Field(0, ge=0)
    """Rounds between evaluations of personal models; 0 for only at the end."""
    batch_size: int | None = Field(None, ge=1)
    """Examples that are scored at once: by default 125 on a CPU, and what suits a GPU's memory."""
    clients: int = Field(5000, ge=0)
    """With more clients than this, a random subset of this size is evaluated."""
    validation: Literal["own", "as_test"] = "own"
    """`as_test` scores a client on the validation rows that `partition.local_test` would pick."""
    convergence: bool = False
    """Record the clients' validation scores after local training, before aggregation."""
    newcomers: float = Field(0.0, ge=0, lt=1)
    """The share of clients, the last ones, that take no part and are scored at the end."""
    newcomer_epochs: int = Field(15, ge=0)
    """The number of one-epoch training calls that a newcomer makes before it is scored."""

    @field_validator("metrics", mode="before")
    @classmethod
    def _listed(cls, given: Any) -> Any:
        metrics = given if isinstance(given, list | tuple | None) else [given]
        if any(isinstance(own, str) and "," in own.rpartition(":")[2] for own in metrics or ()):
            raise ValueError("Write several as [auc,f1]")
        return [own if is_reference(own) else metric_name(own) for own in metrics or ()] or None

    @field_serializer("metrics")
    def _spell_metrics(self, metrics: list[Any] | None) -> list[str] | None:
        return metrics and list(map(spell, metrics))


class FinetuneOptions(Options):
    epochs: int = Field(0, ge=0)
    """Before it is scored, each client tunes a copy of its model for this many epochs."""
    lr: float | None = Field(None, ge=0)
    """By default, the last round's."""


class StopOptions(Options):
    patience: int | None = Field(None, ge=1)
    """End the run after this many rounds in a row without a new best on the validation data."""
    metric: str | None = None
    """What `stop.patience` and `keep=best` go by: `loss` or a metric's name. By default the first
    of `eval.metrics` that is one number with a direction, or else the loss."""

    @field_validator("metric", mode="before")
    @classmethod
    def _named(cls, given: Any) -> Any:
        named = callable(given) or (isinstance(given, str) and is_reference(given))
        return metric_name(given) if named else given


class MetricsOptions(Options):
    port: int | None = Field(None, ge=0, le=65535)
    """Serve Prometheus metrics on this port; 0 picks a free one."""
    host: str = "127.0.0.1"
    """The address to serve them on."""
    tensorboard: bool = False
    """Write each round's figures for TensorBoard, in the run folder's tensorboard/."""


class CheckpointOptions(Options):
    every: int | None = Field(None, ge=0)
    """Rounds between checkpoints, or 0 for none. By default, as often as costs 2% of the time."""


class StateOptions(Options):
    cache_mb: float = Field(512, ge=0)
    """Megabytes of client state kept in memory. The rest spills into the run folder."""


class FaultOptions(Options):
    restarts: int = Field(3, ge=0)
    """How often `fedrt run` goes back to the last checkpoint after losing a process."""
    timeout: float = Field(30, ge=0.1, le=6000)
    """Seconds without a heartbeat after which a rank counts as lost. A busy rank still beats. A
    handshake or a transfer may take four times as long, and a second more for each megabyte."""
    nonfinite: Literal["stop", "drop"] = "stop"
    """When a client returns NaN or infinity: stop the run, or drop its update and new state."""


class Config(Options):
    format_version: Literal[2] = 2
    """The version of the configuration's format."""
    algorithm: SerializeAsAny[Algorithm]
    """A method's name, `file.py:Class` or `package.module:Class`. By default `fedavg`."""
    data: SerializeAsAny[Source]
    """A dataset's name, or `file.py:name`. By default `data.path`, or else `digits`."""
    model: SerializeAsAny[Model]
    """A model's name, `torchvision:NAME` or `file.py:Net`. By default one that suits the data."""
    task: SerializeAsAny[Task] = Task(name="auto")
    """What the targets mean: a task's name or `file.py:Class`. By default, the one that fits."""
    partition: SerializeAsAny[Partitioner]
    """How the data is divided. By default `natural` if it has clients, or else `iid`."""
    clients: int | None = Field(None, ge=1)
    """The population: by default the data's own clients, or else 10."""
    cohort: int | None = Field(None, ge=1)
    """Clients a round. Of `cohort` and `sample_rate`, the last one given wins."""
    sample_rate: float | None = Field(None, gt=0, le=1)
    """The share of the clients in a round: by default all."""
    rounds: int = Field(30, ge=1)
    """The number of rounds to train for."""
    stop: StopOptions = StopOptions()
    keep: Literal["last", "best"] = "last"
    """Whose models are the run's result: the last round's, or the best's on the validation data."""
    seed: int = Field(0, ge=0, lt=2**63)
    """Decides the partition, the initial model, the cohorts and every batch."""
    local: Local = Local()
    loss: Any = "auto"
    """The task's own; `cross_entropy`, `bce`, `mse` or `mae`; or `file.py:name` for a function of
    outputs and labels."""
    personal_init: Literal["shared", "independent"] = "shared"
    """Whether personal models start from the first global model, or each from its own draw."""
    eval: EvaluationOptions = EvaluationOptions()
    finetune: FinetuneOptions = FinetuneOptions()
    devices: SerializeAsAny[Devices] = Devices()
    """Simulated devices and links: a built-in profile, or a CSV file."""
    compression: SerializeAsAny[Compression] = Compression()
    """A lossy code for the weights that travel."""
    privacy: SerializeAsAny[Privacy] = Privacy()
    """Client-level differential privacy."""
    aggregation: SerializeAsAny[Aggregation] = Aggregation()
    """A robust rule in place of the method's mean."""
    attack: SerializeAsAny[Attack] = Attack()
    """What faulty clients do."""
    workers: int | None = Field(None, ge=0, le=4096)
    """Worker processes: by default one a core, or one for each GPU after the coordinator's. With 0,
    all runs in one process."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where workers train. `auto` takes GPUs if there are any."""
    engine: EngineOptions = EngineOptions()
    """`auto` stacks clients whenever the model allows it."""
    precision: Literal["fp32", "tf32", "bf16"] = "fp32"
    """`tf32` lets a GPU round the factors of products and convolutions to 10 bits. `bf16` runs
    forward and backward passes under autocast. Weights stay float32."""
    transfer: Literal["per_client", "pooled"] = "per_client"
    """Send every device's messages, or send shared ones once and sum uploads on the workers."""
    state: StateOptions = StateOptions()
    checkpoint: CheckpointOptions = CheckpointOptions()
    faults: FaultOptions = FaultOptions()
    metrics: MetricsOptions = MetricsOptions()
    profile: bool = False
    """Write trace.json, a timeline of the coordinator and the workers that Perfetto opens."""
    quiet: bool = Field(False, exclude=True)
    """Print nothing but errors."""
    out: Path | None = Field(None, exclude=True)
    """The run folder: by default a new one under runs/."""

    @property
    def keeps_secret(self) -> bool:
        """Whether the run is private, and no mere simulation of that."""
        return isinstance(self.privacy, Gaussian) and self.privacy.seed is None

    @property
    def validated_for(self) -> str | None:
        """The setting that has every round validated, if one does."""
        if self.stop.patience:
            return "stop.patience"
        return "keep=best" if self.keep == "best" else self.stop.metric and "stop.metric"

    @field_serializer("loss")
    def _spell_loss(self, loss: Any) -> str:
        return spell(loss)
