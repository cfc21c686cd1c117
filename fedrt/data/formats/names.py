"""What names say: which files, folders or sheets are the splits, and what a client is called.

A word in a name is weak evidence, since a hospital may be called Test Valley. It counts where
the names around it bear it out.
"""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar, cast

Split = Literal["train", "test", "validation"]
Key = TypeVar("Key")

HELD_OUT: tuple[Split, ...] = ("test", "validation")
_SUFFIX = re.compile(
    r"(\.(csv|[tp]sv|ta[br]|txt|data?|np[yz]|xls[xmb]?|ods|parquet|pq|h5|hdf5|json|zip|tgz))?"
    r"(\.(gz|bz2|xz))?$",
    re.IGNORECASE,
)
_WORD = re.compile(
    r"(?:(?P<train>train(?:ing)?|^data_batch)|(?P<test>test(?:ing)?|^t10k|(?<=^usps\.)t)"
    r"|(?<![a-z])(?P<validation>val(?:id(?:ation)?)?|dev))(?:set|data)?(?![a-z])",
    re.IGNORECASE,
)
_SHARD = re.compile(r"\d+-of-\d+.*|^part-\d+.*")
_FILLER = {"batch", "chunk", "data", "dataset", "part", "set", "shard", "split"}
_JOINTS = "-_. "


class _Mention(NamedTuple):
    """A split's word in a name."""

    split: Split
    before: str
    after: str

    @property
    def rest(self) -> str:
        return (self.before + self.after).strip(_JOINTS)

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
    mentions = {key: _mentions(name) for key, name in stems.items()}
    splits_of: dict[str, set[Split]] = {}
    for mention in (mention for own in mentions.values() for mention in own):
        splits_of.setdefault(_subject(mention.rest), set()).add(mention.split)

    def is_borne_out(mention: _Mention) -> bool:
        return not (subject := _subject(mention.rest)) or len(splits_of[subject]) > 1

    # Where `Leeds train` and `Leeds test` show the habit, `York train` needs no partner.
    habitual = any(subject and len(splits) > 1 for subject, splits in splits_of.items())
    marked: dict[Key, _Mention] = {}
    for key, own in mentions.items():
        likely = [*filter(is_borne_out, own), *(m for m in own if m.is_tag)]
        likely += [m for m in own[::-1] if habitual and not m.before[-1:].isalpha()]
        if likely:
            marked[key] = likely[0]
    found: dict[Split, list[Key]] = {}
    for key, mention in marked.items():
        found.setdefault(mention.split, []).append(key)
    marked_sorts = {sorts[key] for key in marked}
    peers = [key for key in stems if key not in marked and sorts[key] in marked_sorts]
    if "train" in found:
        # `Test Clinic` and `Training Clinic` bear each other out, but not beside `Leeds`.
        sure = (m for m in marked.values() if m.is_tag or not _subject(m.after))
        is_sure = not peers or any(map(is_borne_out, sure))
        return found if is_sure and len(found) > 1 else {}
    # Beside `test`, or beside `leeds_test` and `leeds`, all else is for training.
    others = {key: name for key, name in stems.items() if key not in marked}
    if "test" in found and all(
        sorts[key] != "folder" and (m.is_tag and m.rest in others.values() if m.rest else peers)
        for key, m in marked.items()
    ):
        return {"train": list(others), **found}
    return {}


def clients(stems: Sequence[str], split: Split | None) -> list[str]:
    """The names, less the word for their split where all have it in one place."""
    mentions = [[m for m in _mentions(name) if m.split == split] for name in stems]
    for is_placed in (lambda m: not m.after, lambda m: not m.before, bool):
        placed = [list(filter(is_placed, own)) for own in mentions]
        if all(placed):
            return [own[-1].rest or name for own, name in zip(placed, stems, strict=True)]
    return list(stems)


def are_shards(names: Sequence[str]) -> bool:
    return all(_SHARD.search(name) or not _subject(_WORD.sub("", name)) for name in names)


def _mentions(name: str) -> list[_Mention]:
    return [
        _Mention(cast(Split, match.lastgroup), name[: match.start()], name[match.end() :])
        for match in _WORD.finditer(name)
    ]


def _subject(rest: str) -> str:
    """What a name is about, apart from numbers and words such as `set`."""
    words = re.findall(r"[^\W\d_]+", _SHARD.sub("", rest).casefold())
    return " ".join(word for word in words if word not in _FILLER)
