"""Next-character prediction as LEAF defines it, and plays with `SPEAKER:` lines."""

import re
import string
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedrt.base.errors import InputError
from fedrt.data.files import blame, open_text, plain_punctuation
from fedrt.data.raw import TEXT, Array, Raw, Rows, Windows
from fedrt.data.reading import Reading
from fedrt.data.spelling import note

SYMBOLS = (
    f"\n !\"&'(),-.{string.digits}:;>?{string.ascii_uppercase}[]{string.ascii_lowercase}" + "}"
)
UNKNOWN = len(SYMBOLS)
OUTPUTS = 90
WIDTH = 80

_IDS = np.full(256, UNKNOWN, np.int16)
_IDS[list(SYMBOLS.encode())] = range(len(SYMBOLS))
_SPEAKER = re.compile(r"([^\W\d_][^:!?;]{0,39}?) ?:(?: (.*))?")
_PARTICLES = {"of", "the", "and", "to", "de"}


def read(paths: list[Path], reading: Reading) -> Raw:
    speeches = defaultdict(list)
    for path in paths:
        play = re.sub(r"(?i)\.txt$", "", path.name) + "/" if len(paths) > 1 else ""
        with blame(path), open_text(path) as file:
            for role, line in spoken(file):
                speeches[play + role].append(line)
    return from_speeches(speeches, paths[0].name if len(paths) == 1 else "the plays")


def spoken(lines: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Each line with its speaker. What comes before the first speaker is a title."""
    tidy = [" ".join(unicodedata.normalize("NFC", line).split()) for line in lines]
    has_paragraphs = "" in "\n".join(tidy).strip().split("\n")
    role, previous = "", ""
    for line, following in zip(tidy, [*tidy[1:], ""], strict=False):
        speech = line
        if match := _SPEAKER.fullmatch(line):
            name, rest = match[1], match[2] or ""
            is_name = all(not word[0].islower() or word in _PARTICLES for word in name.split())
            # Verse may end in a colon too, but not at the head of a paragraph or in capitals.
            heads_paragraph = not previous or not (has_paragraphs or rest)
            is_name |= bool(has_paragraphs and following and not rest and name.count(" ") < 3)
            if (name.isupper() and len(name) > 1) or (is_name and heads_paragraph):
                role, speech = name.upper(), rest
        if role and speech:
            yield role, plain_punctuation(speech)
        previous = line


def from_speeches(speeches: Mapping[str, Sequence[str]], place: str) -> Raw:
    """Every window of each role's joined lines, labelled with the character after it."""
    texts = {role: " ".join(" ".join(lines).split()) for role, lines in speeches.items()}
    texts = {role: text for role, text in texts.items() if len(text) > WIDTH}
    if not texts:
        raise InputError(f"No role in {place} says more than {WIDTH} characters. Add more text.")
    lengths = np.array([len(text) for text in texts.values()])
    counts = lengths - WIDTH
    starts = np.arange(counts.sum()) + WIDTH * np.repeat(np.arange(len(texts)), counts)
    text = encode("".join(texts.values()))
    owners = np.repeat(np.array(list(texts), TEXT), counts)
    raw = as_raw(Rows(Windows(text, starts, WIDTH), text[starts + WIDTH], owners))
    short = (role for role in speeches if role not in texts)
    notes = [*note(f"Roles that say too little in {place} for one window", short)]
    if unknown := np.count_nonzero(text == UNKNOWN):
        notes.append(f"{unknown:,} of {len(text):,} characters are not among LEAF's 80 symbols.")
    return replace(raw, notes=tuple(notes))


def are_windows(inputs: Sequence[object], labels: Sequence[object]) -> bool:
    widths = {len(window) if isinstance(window, str) else 0 for window in inputs}
    characters = all(isinstance(label, str) and len(label) == 1 for label in labels)
    return characters and len(widths) == 1 and widths != {0}


def from_windows(windows: Sequence[str], labels: Sequence[str], owners: Array) -> Raw:
    """Windows that were written out one by one, folded back into the text that they share."""
    width = len(windows[0])
    pieces, starts, length, previous = [], [], 0, ""
    for window in windows:
        step = next((s for s in range(1, width) if previous[s:] == window[:-s]), width)
        pieces.append(window[-step:])
        length += step
        starts.append(length - width)
        previous = window
    inputs = Windows(encode("".join(pieces)), np.array(starts), width)
    return as_raw(Rows(inputs, encode("".join(labels)), owners))


def as_raw(rows: Rows) -> Raw:
    transform: dict[str, Any] = {"symbols": SYMBOLS, "unknown": UNKNOWN, "vocabulary": OUTPUTS}
    transform["shape"] = [rows.inputs.width] if isinstance(rows.inputs, Windows) else [WIDTH]
    return Raw(rows, classes=OUTPUTS, vocabulary=OUTPUTS, transform=transform)


def encode(text: str) -> Array:
    points = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
    return np.asarray(_IDS[np.minimum(points, 255)])
