"""A view of the launcher's store in which only those who hold the secret can have written."""

import hmac
import os
from datetime import timedelta

import torch.distributed as dist

from fedrt.base.errors import InputError

SECRET = "FEDRT_SECRET"
SECRET_LINE = (
    "Run `openssl rand -hex 32` once, and on every host put this before torchrun: "
    f"export {SECRET}=<what it printed>"
)
SIGNATURE_BYTES = 32


class SignedStore(dist.Store):
    """torch.distributed takes it too, for the tensor links' addresses.

    A signature covers the attempt and the key, so a value cannot be moved or played again.
    """

    def __init__(self, store: dist.Store, attempt: str, secret: str) -> None:
        super().__init__()
        self.open = dist.PrefixStore(f"fedrt/{attempt}", store)
        self._key = hmac.digest(os.fsencode(secret), attempt.encode(), "sha256")

    def clone(self) -> "SignedStore":
        return self

    def set(self, key: str, value: str | bytes) -> None:
        self.open.set(key, self._signed(key, value))  # type: ignore[arg-type]

    def get(self, key: str) -> bytes:
        return self._verified(key, self.open.get(key))

    def compare_set(self, key: str, expected: str | bytes, value: str | bytes) -> bytes:
        old = expected and self._signed(key, expected)
        found = self.open.compare_set(key, old, self._signed(key, value))  # type: ignore[arg-type]
        return found and self._verified(key, found)

    # These tell a rank only when to go on, never what to believe.

    def add(self, key: str, value: int) -> int:
        return self.open.add(key, value)

    def check(self, keys: list[str]) -> bool:
        return self.open.check(keys)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        self.open.wait(keys, *[timeout] if timeout else [])

    def delete_key(self, key: str) -> bool:
        return self.open.delete_key(key)

    def _signed(self, key: str, value: str | bytes) -> bytes:
        data = value.encode() if isinstance(value, str) else bytes(value)
        return hmac.digest(self._key, f"{len(key)}/{key}".encode() + data, "sha256") + data

    def _verified(self, key: str, signed: bytes) -> bytes:
        data = signed[SIGNATURE_BYTES:]
        if not hmac.compare_digest(signed, self._signed(key, data)):
            raise InputError(
                f"A rank does not hold the same {SECRET} as this one, or a stranger has written "
                f"to the job's store. {SECRET_LINE}"
            )
        return data
