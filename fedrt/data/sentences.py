"""Turns sentences into word ids, as FedBench does for Sent140."""

import io
import json
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from fedrt.base.errors import InputError
from fedrt.data.arrays import Encoded, require_finite
from fedrt.data.files import blame, open_text, plain_punctuation
from fedrt.data.raw import Array
from fedrt.data.reading import Reading

LENGTH = 25
MAX_LEARNED_WORDS = 20_000
_TOKEN = re.compile(r"[\w']+|[.,!?;]")


def encode(train: Array, test: Array, reading: Reading) -> Encoded:
    """The last id stands for unknown words and for padding."""
    transform: dict[str, Any] = {"token": _TOKEN.pattern, "length": LENGTH}
    both = [_words(split, transform) for split in (train, test)]
    embedding, listed = None, reading.text == "listed"
    if glove := reading.glove:
        # The vectors are frozen, so leaving out words that never occur changes no prediction.
        occurring = {word for split in both for line in split for word in line}
        wanted = occurring | {word.lower() for word in occurring}
        vectors = _vectors(Path(glove), lambda word: word in wanted or not listed)
        # Most such files are in lower case. In a cased one, a word's own spelling comes first.
        spelt = {word: word if word in vectors else word.lower() for word in occurring}
        needed = set(spelt.values())
        words = [word for word in vectors if word in needed or not listed]
        with blame(glove):
            embedding = np.stack([*(vectors[w] for w in words), np.zeros_like(vectors[words[0]])])
        require_finite(embedding, f"The vectors in {glove}")
        found = sum(word in vectors for word in spelt.values())
        transform |= {"else_lower_case": True, "vector_width": embedding.shape[1]}
        note = f"{found:,} of the {len(occurring):,} words have a vector in {glove}."
    elif listed:
        counts = Counter(word for line in both[0] for word in line)
        words = sorted(counts, key=lambda word: (-counts[word], word))[:MAX_LEARNED_WORDS]
        note = (
            f"The model learns vectors for the {len(words):,} commonest training words. "
            "Set data.glove to use pretrained ones."
        )
    else:
        words, note = [], f"Words are hashed into {MAX_LEARNED_WORDS:,} ids."
    hashes = not (glove or listed)
    unknown = MAX_LEARNED_WORDS if hashes else len(words)
    transform |= ({"hash_buckets": unknown} if hashes else {"words": words}) | {"unknown": unknown}
    train, test = (_ids(split, transform) for split in both)
    fitted = ("text",) if listed else ()
    return Encoded(train, test, unknown + 1, embedding, transform, (note,), fitted)


def apply(sentences: Array, transform: dict[str, Any]) -> Array:
    return _ids(_words(sentences, transform), transform)


def _words(sentences: Array, transform: dict[str, Any]) -> list[list[str]]:
    token, length = re.compile(transform["token"]), transform["length"]
    return [token.findall(plain_punctuation(line))[:length] for line in sentences.tolist()]


def _ids(lines: list[list[str]], transform: dict[str, Any]) -> Array:
    ids = {word: i for i, word in enumerate(transform.get("words", ()))}
    unknown: int = transform["unknown"]

    def id_of(word: str) -> int:
        if "hash_buckets" in transform:
            return zlib.crc32(word.encode()) % unknown
        lowers = word not in ids and "else_lower_case" in transform
        return ids.get(word.lower() if lowers else word, unknown)

    tokens = np.full((len(lines), transform["length"]), unknown, np.int32)
    for line, row in zip(lines, tokens, strict=True):
        row[: len(line)] = list(map(id_of, line))
    return tokens


def _vectors(path: Path, wanted: Callable[[str], bool]) -> dict[str, Array]:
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
                    found = {word: np.array(v, np.float32) for word, v in pairs if wanted(word)}
                else:
                    found = _from_lines(file, wanted, path)
    if not found:
        raise InputError(f"{path} has a vector for none of the words. Check data.glove.")
    return found


def _from_lines(
    lines: Iterable[str], wanted: Callable[[str], bool], path: Path
) -> dict[str, Array]:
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
        if wanted(word) and count == width:
            with blame(f"{path}, line {number}"):
                found.setdefault(word, np.array(values.split(" "), np.float32))
    return found
