"""The options that decide what is decoded. Each combination has its own place in the cache."""

from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, PositiveInt

from fedrt.base.errors import InputError
from fedrt.base.options import Part


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str | int | float) else value


def _spelt(value: Any) -> Any:
    return str(value) if isinstance(value, bool) else value


def _unlisted(value: Any) -> Any:
    return value[0] if isinstance(value, list | tuple) and len(value) == 1 else value


T = TypeVar("T")
Several = Annotated[list[T], BeforeValidator(_listed)]
Location = Annotated[
    str,
    BeforeValidator(lambda path: str(path) if isinstance(path, Path) else path),
    AfterValidator(lambda path: str(Path(path).expanduser().absolute())),
]


class Reading(Part):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    path: Location | None = None
    """A file, folder or archive. Its format is told from its content."""
    test_path: Location | None = None
    """The test examples, where they are kept apart from `path`."""
    test_fraction: float | None = Field(None, gt=0, lt=1)
    """The share held out when the data has no test split: 0.2, or 0.1 for sent140 and synthetic."""
    split_seed: int = Field(0, ge=0)
    """Seeds that split. It is apart from the run's seed, so that runs share one test set."""
    label: Annotated[str | list[str] | None, BeforeValidator(_unlisted)] = None
    """The column, array or attribute to predict, or a list of a table's columns."""
    client: str | None = None
    """The column or array that says whose each example is, for `partition=natural`."""
    names: Literal["auto", "clients"] = "auto"
    """With `clients`, no file or sheet is taken for a split or a shard, whatever it is called."""
    min_examples: PositiveInt | None = None
    """Leaves out natural clients with fewer examples. sent140 keeps users with at least 50."""
    sheets: Several[str] | None = None
    """The sheets of a workbook to read. By default, all that hold a table with the label."""
    columns: Several[str] | None = Field(None, min_length=2)
    """Names the columns of a table that has no header, in their order."""
    missing: Literal["median", "mean", "drop", "refuse"] = "median"
    """Whether a table's gaps are filled from the training rows, cost their rows, or are refused."""
    features: Several[str] | None = None
    """A table's input columns. By default all but the label, the client and identifiers."""
    ignore: Several[str] | None = None
    """Columns of a table to leave out."""
    categorical: Several[str] | None = None
    """Columns of a table to read as categories, whatever they hold."""
    classes: Several[str] | None = Field(None, min_length=2)
    """The labels, in the order of the model's outputs. By default, those that the data has."""
    positive: Several[Annotated[str, BeforeValidator(_spelt)]] | None = Field(None, min_length=1)
    """The labels that count as positive. All others are negative, which makes the task binary."""
    scale: Literal["pooled", "client"] = "pooled"
    """Whose training rows standardise a table's numbers. Privacy makes `client` the default."""
    text: Literal["listed", "hashed"] = "listed"
    """Whether words and categories are listed from the training rows. Privacy hashes them."""
    decimal: Literal["point", "comma"] | None = None
    """A text table's decimal mark, where its numbers leave that open."""
    size: int | None = Field(None, gt=0, le=4096)
    """Image files are resized to this many pixels a side."""
    bits: int | None = Field(None, ge=8, le=16)
    """How many bits 16-bit image files use. By default, as many as the training images need."""
    shape: Several[PositiveInt] | None = None
    """Reshapes each example, as [1, 28, 28] does a row of 784 pixels."""
    vocabulary: PositiveInt | None = None
    """Says that integer inputs are token ids below this number."""
    glove: Location | None = None
    """Word vectors for sentences, such as glove.6B.300d.txt. Without them the model learns some."""

    @property
    def labels(self) -> list[str]:
        return (
            [self.label] if isinstance(self.label, str) and self.label else list(self.label or ())
        )

    @property
    def sole_label(self) -> str | None:
        """For the formats that are no tables."""
        if len(self.labels) > 1:
            raise InputError(
                "data.label lists several names, which only a table's columns can be. Name one."
            )
        return next(iter(self.labels), None)
