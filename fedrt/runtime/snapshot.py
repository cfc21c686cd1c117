"""The models of an earlier round, kept as those entries of the store that have changed since."""

from fedrt.runtime.store import Key, Store
from fedrt.transport.packing import Packet

KINDS = ("server", "client")
FORMER = "former "


class Snapshot:
    """Taking one copies nothing. An entry is set aside when it is first replaced.

    What is set aside lies in the store, so it spills and is checkpointed like the rest. Its header
    lists the entry's own, or is empty if there was no entry. It is None once it is not needed.
    """

    def __init__(self, store: Store) -> None:
        """Goes on with the one in the store, or else takes one."""
        self.store = store
        self._replaced = {
            Key(kind, key.number)
            for kind in KINDS
            for key in store.keys(FORMER + kind)
            if store.recall(key) is not None
        }
        store.before_put = self._set_aside

    def retake(self) -> None:
        while self._replaced:
            # A checkpoint of changes cannot say that an entry is gone.
            self.store.note(_former(self._replaced.pop()), None)

    def roll_back(self) -> None:
        """No checkpoint may follow, since training goes on from the last round."""
        self.store.before_put = None
        for key in sorted(self._replaced):
            former = self.store.get(_former(key))
            self.store.remove(_former(key))
            if former and former.header:
                self.store.put(key, Packet(former.header[0], former.buffer))
            else:
                self.store.remove(key)

    def _set_aside(self, key: Key) -> None:
        if key.kind in KINDS and key not in self._replaced:
            self._replaced.add(key)
            old = self.store.get(key)
            former = Packet([old.header], old.buffer) if old else Packet([])
            self.store.put(_former(key), former)


def _former(key: Key) -> Key:
    return Key(FORMER + key.kind, key.number)
