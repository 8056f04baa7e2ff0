"""Large content that records hold by reference."""

from collections.abc import Callable
from typing import final
lazy import hashlib


@final
class Blob:
    """Immutable bytes, identified by their SHA-256 digest and stored once for each content.

    It is not an attrs class, so that code that walks records treats it as a single value.

    Attributes:
        sha256: The content's digest, in hexadecimal.
        size: The content's length in bytes.
    """

    __slots__ = ("_load", "sha256", "size")

    def __init__(self, sha256: str, size: int, load: Callable[[str], bytes]) -> None:
        self.sha256, self.size, self._load = sha256, size, load

    @classmethod
    def from_bytes(cls, content: bytes) -> Blob:
        """Return a blob that holds `content` in memory."""
        return cls(hashlib.sha256(content).hexdigest(), len(content), lambda _: content)

    def read_bytes(self) -> bytes:
        """Return the content. A stored blob is read from its store or report on each call.

        Raises:
            StoreError: If the content was deleted or is damaged.
        """
        return self._load(self.sha256)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Blob) and other.sha256 == self.sha256

    def __hash__(self) -> int:
        return hash(self.sha256)

    def __repr__(self) -> str:
        return f"<Blob {self.sha256[:12]}: {self.size:,} bytes>"

    def __reduce__(self) -> tuple[Callable[[bytes], Blob], tuple[bytes]]:
        return Blob.from_bytes, (self.read_bytes(),)

    def __fingerprint__(self) -> str:
        return self.sha256
