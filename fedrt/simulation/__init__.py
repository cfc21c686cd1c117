"""Settings that wrap any method: devices, compression, privacy, robust aggregation and attacks."""

from collections.abc import Mapping
from typing import Any

from fedrt.base.errors import unknown
from fedrt.base.options import Part
from fedrt.base.references import spell
from fedrt.simulation import aggregation, attacks, compression, devices, privacy

# From a key to the parts that it may name. The first is the default, and does nothing.
KINDS: dict[str, Mapping[str, type[Part]]] = {
    "devices": devices.KINDS,
    "compression": compression.KINDS,
    "privacy": privacy.KINDS,
    "aggregation": aggregation.KINDS,
    "attack": attacks.KINDS,
}


def choose(key: str, name: Any) -> type[Part]:
    if key == "devices" and devices.is_file(name):
        return devices.Timed
    name = "none" if name is None else spell(name)
    if name not in KINDS[key]:
        raise unknown(key, name, KINDS[key])
    return KINDS[key][name]
