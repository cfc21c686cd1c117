"""Turns sentences into word ids, as FedBench does for Sent140."""

import io
import json
import re
import zipfile
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from fedrt.base.errors import InputError
from fedrt.data.arrays import Encoded, require_finite
from fedrt.data.files import blame, open_text, plain_punctuation
from fedrt.data.raw import Array

LENGTH = 25
MAX_LEARNED_WORDS = 20_000
_TOKEN = re.compile(r"[\w']+|[.,!?;]")


def encode(train: Array, test: Array, glove: str | None) -> Encoded:
    """The last id stands for unknown words and for padding."""
    both = [
        [_TOKEN.findall(plain_punctuation(line))[:LENGTH] for line in split.tolist()]
        for split in (train, test)
    ]
    embedding = None
    if glove:
        # The vectors are frozen, so leaving out words that never occur changes no prediction.
        occurring = {word for split in both for line in split for word in line}
        words, embedding = _vectors(Path(glove), occurring)
        note = f"{len(words):,} of the {len(occurring):,} words have a vector in {glove}."
    else:
        counts = Counter(word for line in both[0] for word in line)
        words = sorted(counts, key=lambda word: (-counts[word], word))[:MAX_LEARNED_WORDS]
        note = (
            f"The model learns vectors for the {len(words):,} commonest training words. "
            "Set data.glove to use pretrained ones."
        )
    ids = {word: i for i, word in enumerate(words)}
    tokens = [np.full((len(split), LENGTH), len(words), np.int32) for split in both]
    for split, array in zip(both, tokens, strict=True):
        for line, row in zip(split, array, strict=True):
            row[: len(line)] = [ids.get(word, len(words)) for word in line]
    transform = {"token": _TOKEN.pattern, "length": LENGTH, "words": words, "unknown": len(words)}
    return Encoded(tokens[0], tokens[1], len(words) + 1, embedding, transform, (note,))


def _vectors(path: Path, wanted: set[str]) -> tuple[list[str], Array]:
    if not path.is_file():
        raise InputError(f"There is no file {path}. Check data.glove.")
    with blame(path):
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                widest = max(archive.infolist(), key=lambda member: member.file_size)
                found = _from_lines(io.TextIOWrapper(archive.open(widest), "utf-8"), wanted, path)
        else:
            with open_text(path) as file:
                is_json = file.read(2) == '{"'
                file.seek(0)
                if is_json:
                    leaf = json.load(file)
                    pairs = zip(leaf["vocab"], leaf["emba"], strict=False)
                    found = {word: np.array(v, np.float32) for word, v in pairs if word in wanted}
                else:
                    found = _from_lines(file, wanted, path)
        if not found:
            raise InputError(f"{path} has a vector for none of the words. Check data.glove.")
        vectors = list(found.values())
        embedding = np.stack([*vectors, np.zeros_like(vectors[0])])
    require_finite(embedding, f"The vectors in {path}")
    return list(found), embedding


def _from_lines(lines: Iterable[str], wanted: set[str], path: Path) -> dict[str, Array]:
    found: dict[str, Array] = {}
    width = 0
    for number, line in enumerate(lines, 1):
        word, _, values = line.strip(" \r\n").partition(" ")
        is_count_line = number == 1 and word.isdigit() and values.isdigit()
        if not word or is_count_line:
            continue
        count = values.count(" ") + 1
        width = width or count
        if count < width:
            raise InputError(
                f"{path}, line {number}, has {count} values where others have {width}. "
                "The file may be cut short: fetch it again."
            )
        # A longer line holds a phrase with spaces in it, which is never a token.
        if word in wanted and count == width:
            with blame(f"{path}, line {number}"):
                found.setdefault(word, np.array(values.split(" "), np.float32))
    return found
