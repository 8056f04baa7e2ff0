"""Attachments in the viewer's payloads. A trial refers to content that the page loads by digest."""

from collections.abc import Iterable, Iterator
from typing import Any

from evalkit.core.attachments import Attachment
from evalkit.core.ledger import Ledger

MAX_EMBEDDED_BYTES = 200 * 2**20

# Any other download is named `.txt` or `.bin`, so that opening it runs nothing.
_SAFE_SUFFIXES = {
    "application/pdf": "pdf",
    "audio/flac": "flac",
    "audio/mpeg": "mp3",
    "audio/wav": "wav",
    "image/gif": "gif",
    "image/jpeg": "jpg",
    "image/png": "png",
    "image/webp": "webp",
}


def encode_attachment(attachment: Attachment) -> dict[str, Any]:
    is_source = attachment.is_text or attachment.media_type.endswith("xml")
    suffix = _SAFE_SUFFIXES.get(attachment.media_type, "txt" if is_source else "bin")
    return {
        "digest": attachment.sha256,
        "type": attachment.media_type,
        "name": attachment.name,
        "size": attachment.size,
        "isText": is_source,
        "fileName": f"{attachment.sha256[:12]}.{suffix}",
    }


def index_attachments(ledger: Ledger) -> dict[str, Attachment]:
    """Return the attachments of `ledger` by digest."""
    return {item.sha256: item for entry in ledger for item in entry.attachments}


def iterate_embedded_blobs(attachments: Iterable[Attachment]) -> Iterator[tuple[str, str]]:
    """Yield the digest and base64 of each attachment that fits in `MAX_EMBEDDED_BYTES`."""
    remaining_bytes = MAX_EMBEDDED_BYTES
    for attachment in attachments:
        if attachment.size <= remaining_bytes:
            remaining_bytes -= attachment.size
            yield attachment.sha256, attachment.to_base64()
