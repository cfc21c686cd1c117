"""FedBench's LSTMs."""

from abc import abstractmethod

import torch
from pydantic import Field
from torch import nn

from fedrt.data.dataset import Dataset
from fedrt.models.layers import Reader, chain
from fedrt.models.model import MAX_WIDTH, Model

# FedBench's tables have 90 rows although its alphabet is smaller.
CHARACTERS = 90


def predicts_next_token(dataset: Dataset) -> bool:
    """Whether the labels look like tokens too: about as many classes as token ids."""
    if dataset.vocabulary is None or dataset.classes is None or dataset.embedding is not None:
        return False
    return 2 * dataset.classes > dataset.vocabulary


class TextModel(Model):
    def _create(self, dataset: Dataset) -> nn.Module:
        if dataset.vocabulary is None or len(dataset.shape) != 1:
            raise self._misfit("integer tokens of shape [steps]", dataset, "Use model=mlp.")
        return chain(*self._layers(dataset, dataset.vocabulary))

    @abstractmethod
    def _layers(self, dataset: Dataset, vocabulary: int) -> list[nn.Module]: ...


class NumberedCharLstm(TextModel):
    def _depth(self) -> int:
        return int(self.name[-1])

    def _layers(self, dataset: Dataset, vocabulary: int) -> list[nn.Module]:
        least_outputs = CHARACTERS if predicts_next_token(dataset) else 1
        return [
            nn.Embedding(max(vocabulary, CHARACTERS), 8, padding_idx=0),
            Reader(8, 256, self._depth()),
            nn.Linear(256, max(dataset.outputs, least_outputs)),
        ]


class CharLstm(NumberedCharLstm):
    depth: int = Field(2, ge=1, le=4)
    """The number of LSTM layers."""

    def _depth(self) -> int:
        return self.depth


class SentLstm(TextModel):
    embedding_width: int = Field(64, ge=1, le=MAX_WIDTH)
    """The width of the embedding that is learned when the data has no pretrained vectors."""

    def _layers(self, dataset: Dataset, vocabulary: int) -> list[nn.Module]:
        if dataset.embedding is None:
            embedding = nn.Embedding(vocabulary, self.embedding_width)
        else:
            vectors = torch.tensor(dataset.embedding, dtype=torch.float32)
            embedding = nn.Embedding.from_pretrained(vectors, freeze=True)
        return [
            *(embedding, Reader(embedding.embedding_dim, 128, 1)),
            *(nn.Linear(128, 10), nn.ReLU(), nn.Dropout(0.5), nn.Linear(10, dataset.outputs)),
        ]

    def _draw_as_fedbench(self, layer: nn.Module) -> None:
        if isinstance(layer, nn.Linear):
            nn.init.uniform_(layer.weight, -0.1, 0.1)
            nn.init.zeros_(layer.bias)
