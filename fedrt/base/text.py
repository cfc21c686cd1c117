"""Text, however it was saved."""

import math

from charset_normalizer import from_bytes

_NARROW = ["utf_8", "cp1252", "latin_1"]
_WIDE = ["utf_16", "utf_32", "utf_16_le", "utf_16_be"]


def encoding_of(content: bytes) -> str:
    # Left to judge what looks like prose, the library would garble a few valid UTF-8 tables.
    isolated, judged = (_WIDE + _NARROW, 512) if b"\0" in content else (_NARROW, 1)
    found = from_bytes(content, 1, judged, math.inf, isolated, preemptive_behaviour=False)[0]
    return "utf_8_sig" if found.encoding == "utf_8" else found.encoding
