"""What names say: which files, folders or sheets are the splits, and what a client is called.

A word in a name is weak evidence, since a hospital may be called Test Valley. It counts where
the names around it bear it out.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar, cast

from fedrt.data.spelling import meaning

Split = Literal["train", "test", "validation"]
Key = TypeVar("Key")

HELD_OUT: tuple[Split, ...] = ("test", "validation")
# Sorts of entries: a folder that holds images itself, and any other.
CLASS, FOLDER = "class", "folder"
_SUFFIX = re.compile(
    r"(\.(csv|[tp]sv|ta[br]|txt|data?|np[yz]|xls[xmb]?|ods|parquet|pq|h5|hdf5|json|zip|tgz))?"
    r"(\.(gz|bz2|xz))?$",
    re.IGNORECASE,
)
_WORD = re.compile(
    r"(?:(?P<train>train(?:ing)?|^data_batch|(?<=\.)tr[an]$)"
    r"|(?P<test>test(?:ing)?|^t10k|(?<=\.)(?:tes|tst|t)$)"
    r"|(?<![a-z])(?P<validation>val(?:id(?:ation)?)?|dev|eval(?:uation)?|hold[-_ ]?out))"
    # A capital may start the next word, as in testA.
    r"(?:set|data)?(?-i:(?![a-z])(?!(?<=[A-Z])[A-Z]))",
    re.IGNORECASE,
)
_SHARD = re.compile(r"\d+-of-\d+.*|^part-\d+.*|^0\d{3,}$")
_FILLER = re.compile(
    r"(batch|chunk|data|dataset|example|file|image|img|part|sample|set|shard|split)s?|final|global"
)
_JOINTS = "-_. "


class _Mention(NamedTuple):
    """A split's word in a name."""

    split: Split
    before: str
    word: str
    after: str

    @property
    def rest(self) -> str:
        return (self.before + self.after).strip(_JOINTS)

    @property
    def is_word(self) -> bool:
        """As in `PublicTest`, and unlike the end of `latest`."""
        last = self.before[-1:]
        return not last.isalpha() or (last.islower() and self.word[0].isupper())

    @property
    def is_bare(self) -> bool:
        return not _subject(self.rest)

    @property
    def place(self) -> tuple[bool, bool]:
        return not self.before, not self.after

    @property
    def topics(self) -> set[str]:
        """What it would share with its partner in another split."""
        start = self.before if " " not in self.before + self.after else ""
        return {_subject(self.rest), _subject(start)} - {""}

    @property
    def is_tag(self) -> bool:
        """Whether it is set off at one end, as programs do it: `train_full` or `leeds-test`."""
        edge = self.after[:1] if not self.before else self.before[-1] * (not self.after)
        return edge in ("-", "_", ".") and " " not in self.rest


def stem(path: Path) -> str:
    name = unicodedata.normalize("NFC", path.name)
    return _SUFFIX.sub("", name) if path.is_file() else name


def divide(stems: Mapping[Key, str], sorts: Mapping[Key, str]) -> dict[Split, list[Key]]:
    """The entries of each split, or nothing if there are none. `sorts` tells which are alike."""
    mentions = {
        key: [m for m in _mentions(name) if (m.split, sorts[key]) != ("train", CLASS)]
        for key, name in stems.items()
    }
    every = [mention for own in mentions.values() for mention in own]
    splits_of: dict[str, set[Split]] = {}
    for mention in every:
        for topic in mention.topics:
            splits_of.setdefault(topic, set()).add(mention.split)

    def is_paired(mention: _Mention) -> bool:
        return any(len(splits_of[topic]) > 1 for topic in mention.topics)

    # Where `Leeds train` and `Leeds test` show the habit, `York train` needs no partner.
    habits = {mention.place for mention in every if is_paired(mention)}
    marked: dict[Key, _Mention] = {}
    for key, own in mentions.items():
        likely = [m for m in own if m.is_bare or is_paired(m)] + [m for m in own if m.is_tag]
        likely += [m for m in own if m.is_word and (m.place in habits or sorts[key] == FOLDER)]
        if likely:
            marked[key] = likely[0]
    if any(m.is_bare and m.split == "train" for m in marked.values()):
        # Beside `train`, a mere mention will do for a split that is lacking.
        lacking = set(HELD_OUT) - {mention.split for mention in marked.values()}
        pairs = ((key, m) for key, own in mentions.items() for m in own)
        marked = {key: m for key, m in pairs if m.is_word and m.split in lacking} | marked
    found: dict[Split, list[Key]] = {}
    for key in filter(marked.__contains__, stems):
        found.setdefault(marked[key].split, []).append(key)
    marked_sorts = {sorts[key] for key in marked}
    others = [key for key in stems if key not in marked]
    has_peers = any(sorts[key] in marked_sorts for key in others)
    if "train" in found:
        # `Test Clinic` and `Training Clinic` bear each other out, but not beside `Leeds`.
        is_sure = not has_peers or any(
            m.is_bare
            or sorts[key] == FOLDER
            or (is_paired(m) and (m.is_tag or not _subject(m.after)))
            for key, m in marked.items()
        )
        return found if is_sure and len(found) > 1 else {}
    return _beside_tests(stems, sorts, mentions)


def _beside_tests(
    stems: Mapping[Key, str], sorts: Mapping[Key, str], mentions: Mapping[Key, list[_Mention]]
) -> dict[Split, list[Key]]:
    """Beside `test`, or beside `leeds_test` and `leeds`, all other files are for training."""
    known, counts = set(map(meaning, stems.values())), Counter(sorts.values())
    found: dict[Split, list[Key]] = {}
    for key, own in mentions.items():
        held_out = [
            m.split
            for m in own
            if (m.is_bare and counts[sorts[key]] > 1 and not re.search(r"\d", m.rest))
            or ((m.is_tag or (m.is_word and not m.after)) and meaning(m.rest) in known)
        ]
        is_file = sorts[key] not in (FOLDER, CLASS)
        found.setdefault(held_out[0] if held_out and is_file else "train", []).append(key)
    return found if {"train", "test"} <= found.keys() else {}


def are_plain(train: Sequence[str], held_out: Sequence[str]) -> bool:
    """Whether these splits' names could hardly be those of clients, as `train` and `test_a`."""
    is_bare = all(any(m.is_bare for m in _mentions(name)) for name in train)
    return is_bare and all(any(m.is_bare or m.is_tag for m in _mentions(n)) for n in held_out)


def is_whole_of(name: str, part: str) -> bool:
    """As `iris` or `iris_full` is of `iris_train`."""
    whole = meaning(re.sub(r"(?i)[-_. ](all|full)$", "", name))
    return any(whole == meaning(mention.rest) for mention in _mentions(part))


def mentions_split(name: str) -> bool:
    return bool(_mentions(name))


def mentions_test(name: str) -> bool:
    return any(mention.is_word and mention.split != "train" for mention in _mentions(name))


def clients(stems: Sequence[str], split: Split | None) -> list[str]:
    """The names, less the word for their split where all have it in one place."""
    mentions = [[m for m in _mentions(name) if m.split == split] for name in stems]
    for is_placed in (lambda m: not m.after, lambda m: not m.before, bool):
        placed = [list(filter(is_placed, own)) for own in mentions]
        if all(placed):
            return [own[-1].rest or name for own, name in zip(placed, stems, strict=True)]
    return list(stems)


def are_shards(names: Sequence[str]) -> bool:
    """`train-1` and `data_1` are, and a client's number or address is not."""
    return all(
        _SHARD.search(name) or (re.search("(?i)[a-z]", name) and not _subject(_WORD.sub("", name)))
        for name in names
    )


def _mentions(name: str) -> list[_Mention]:
    return [
        _Mention(cast(Split, match.lastgroup), name[: match.start()], match[0], name[match.end() :])
        for match in _WORD.finditer(name)
    ]


def _subject(rest: str) -> str:
    """What a name is about, apart from numbers and words such as `set`."""
    words = re.findall(r"[^\W\d_]+", _SHARD.sub("", rest).casefold())
    return " ".join(word for word in words if not _FILLER.fullmatch(word))
