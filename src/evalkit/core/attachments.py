"""Files that accompany a message or a reply."""

import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Self
lazy import mimetypes
lazy from base64 import b64decode, b64encode
lazy from pathlib import Path

import attrs

from evalkit._utils.errors import ConfigError
from evalkit._utils.records import frozen
from evalkit._utils.validation import format_short_repr, require_type
from evalkit.core.blobs import Blob

MAX_ATTACHMENT_BYTES = 20 * 2**20
UNKNOWN_MEDIA_TYPE = "application/octet-stream"

_MEDIA_TYPE = r"[a-z0-9][\w!#$&^.+-]{0,126}/[a-z0-9][\w!#$&^.+-]{0,126}"
_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
    "application/pdf": rb"%PDF-\d",
    "audio/wav": rb"RIFF....WAVE",
    "audio/mpeg": rb"ID3[\x02-\x04]|\xff[\xfb\xfa\xf3\xf2\xe3]",
    "audio/flac": rb"fLaC[\x00\x80]",
}
_SYNONYMS = {
    "image/jpg": "image/jpeg",
    "audio/mp3": "audio/mpeg",
    "audio/wave": "audio/wav",
    "audio/vnd.wave": "audio/wav",
    "audio/x-wav": "audio/wav",
}


@frozen(init=False, repr=False)
class Attachment:
    """An image, a PDF, audio or another file in a message or a reply.

    Two attachments are equal, and have one fingerprint, if their content and media type are.

    Args:
        path_or_bytes: The content, or the path of a file, which is read at once.
        media_type: Such as `image/png`. The default comes from the content, or else the suffix.
        name: A label for reports, by default the file's name. It is not sent to a model or service.

    Raises:
        ConfigError: The file cannot be read or is over 20 MiB, or its media type is unknown.
    """

    blob: Blob
    media_type: str
    name: str | None = attrs.field(default=None, eq=False)

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes | Blob,
        *,
        media_type: str | None = None,
        name: str | None = None,
    ) -> None:
        if isinstance(path_or_bytes, Blob):
            blob = path_or_bytes
        elif isinstance(path_or_bytes, (bytes, bytearray)):
            blob = Blob.from_bytes(bytes(path_or_bytes))
        else:
            blob = Blob.from_bytes(_read_file(path_or_bytes))
            file_name = Path(path_or_bytes).name
            media_type = media_type or detect_media_type(blob.read_bytes(), file_name)
            name = name or file_name
        if blob.size > MAX_ATTACHMENT_BYTES and blob is not path_or_bytes:
            raise ConfigError(
                f"The attachment {format_short_repr(name or blob.sha256[:12])} is larger than the "
                f"limit of {MAX_ATTACHMENT_BYTES // 2**20} MiB. Compress or split it."
            )
        if name is not None:
            require_type("An attachment's name", name, str)
        media_type = _normalize_media_type(media_type or detect_media_type(blob.read_bytes()))
        self.__attrs_init__(blob, media_type, name)

    @classmethod
    def from_base64(
        cls, data: str, *, media_type: str | None = None, name: str | None = None
    ) -> Self:
        """Decode base64, or a `data:` URL. Unrecognized content is `application/octet-stream`.

        Raises:
            ConfigError: `data` is neither, or the content is over the size limit.
        """
        require_type("An attachment's data", data, str)
        if url := re.match(r"data:([^,]*);base64,", data):
            data, media_type = data[url.end() :], media_type or url[1]
        try:
            content = b64decode("".join(data.split()), validate=True)
        except ValueError:
            raise ConfigError(
                f"An attachment's data must be base64, not {format_short_repr(data)}."
            ) from None
        media_type = media_type or detect_media_type(content) or UNKNOWN_MEDIA_TYPE
        return cls(content, media_type=media_type, name=name)

    @property
    def sha256(self) -> str:
        """The content's digest, in hexadecimal."""
        return self.blob.sha256

    @property
    def size(self) -> int:
        """The content's length in bytes."""
        return self.blob.size

    @property
    def is_text(self) -> bool:
        """Whether the media type is `text/*` or JSON."""
        return self.media_type.startswith("text/") or self.media_type == "application/json"

    def read_bytes(self) -> bytes:
        """Return the content."""
        return self.blob.read_bytes()

    def to_base64(self) -> str:
        """Return the content in base64."""
        return b64encode(self.read_bytes()).decode()

    def to_data_url(self) -> str:
        """Return the content as a `data:` URL."""
        return f"data:{self.media_type};base64,{self.to_base64()}"

    def __repr__(self) -> str:
        return f"<Attachment {describe_attachment(self)}>"

    def __deepcopy__(self, _memo: object) -> Self:
        return self

    def __fingerprint__(self) -> object:
        return self.sha256, self.media_type

    def __scrub__(self, scrub: Callable[[object], str]) -> Attachment:
        """Redact the labels. The store redacts the content."""
        media_type = self.media_type
        if scrub(media_type) != media_type:
            media_type = UNKNOWN_MEDIA_TYPE
        return Attachment(self.blob, media_type=media_type, name=scrub(self.name))


type Attachments = Attachment | Iterable[Attachment]


def parse_attachments(value: Attachments) -> tuple[Attachment, ...]:
    if not value:
        return ()
    items: object = value
    if isinstance(items, (str, bytes)) or not isinstance(items, Iterable):
        items = [items]
    fix = "Use ek.Attachment(path_or_bytes)."
    return tuple(require_type("Each of attachments", item, Attachment, fix) for item in items)


def reject_attachments(subject: str, value: object) -> None:
    """Reject an attachment as `value` or as one of its items, since JSON data would drop it."""
    if isinstance(value, dict):
        value = [*value.values()]
    if Attachment in map(type, value if isinstance(value, (list, tuple)) else [value]):
        raise ConfigError(
            f"{subject} is JSON data, and cannot hold an attachment. "
            "Pass it as attachments= of a message or a reply."
        )


def describe_attachment(attachment: Attachment) -> str:
    name = attachment.name or attachment.sha256[:12]
    return f"{name} ({attachment.media_type}, {attachment.size:,} bytes)"


def decode_text(attachment: Attachment) -> str | None:
    """Return the content if it is UTF-8, whatever the media type."""
    with suppress(UnicodeDecodeError):
        return attachment.read_bytes().decode()
    return None


def rewrite_text(attachment: Attachment, rewrite: Callable[[str], str]) -> Attachment:
    """Return `attachment` with `rewrite` applied to its content, if that is UTF-8."""
    if (text := decode_text(attachment)) is None or (rewritten := rewrite(text)) == text:
        return attachment
    blob = Blob.from_bytes(rewritten.encode())
    return Attachment(blob, media_type=attachment.media_type, name=attachment.name)


class ReadTracker:
    """Detects a user's conversion function that drops an attachment, by its never reading it."""

    def __init__(self) -> None:
        self._unread: dict[str, Attachment] = {}

    def track(self, attachments: Iterable[Attachment]) -> tuple[Attachment, ...]:
        """Return equal attachments that record a read of their content."""
        return tuple(map(self._track_one, attachments))

    def describe_unread(self) -> str | None:
        """Describe the first tracked attachment whose content was not read, if there is one."""
        return next(map(describe_attachment, self._unread.values()), None)

    def _track_one(self, attachment: Attachment) -> Attachment:
        def load(sha256: str) -> bytes:
            self._unread.pop(sha256, None)
            return attachment.read_bytes()

        self._unread[attachment.sha256] = attachment
        blob = Blob(attachment.sha256, attachment.size, load)
        return Attachment(blob, media_type=attachment.media_type, name=attachment.name)


def detect_media_type(content: bytes, file_name: str = "") -> str | None:
    for media_type, signature in _SIGNATURES.items():
        if re.match(signature, content, re.DOTALL):
            return media_type
    # A new instance ignores the machine's own tables, so that fingerprints agree everywhere.
    return mimetypes.MimeTypes().types_map[True].get(Path(file_name).suffix.lower())


def _normalize_media_type(media_type: object) -> str:
    if media_type is None:
        raise ConfigError('The type of an attachment is unknown. Pass media_type="text/plain".')
    essence = require_type("media_type", media_type, str).partition(";")[0].strip().lower()
    if not re.fullmatch(_MEDIA_TYPE, essence, re.ASCII):
        raise ConfigError(
            f'media_type must be like "image/png", not {format_short_repr(media_type)}.'
        )
    return _SYNONYMS.get(essence, essence)


def _read_file(path: object) -> bytes:
    if not isinstance(path, (str, os.PathLike)):
        raise ConfigError(f"An attachment is a path or bytes, not {format_short_repr(path)}.")
    try:
        if Path(path).is_file():
            with Path(path).open("rb") as file:
                return file.read(MAX_ATTACHMENT_BYTES + 1)
        reason = f"there is no such file. A relative path starts from {Path.cwd()}"
    except OSError as error:
        reason = error.strerror or str(error)
    raise ConfigError(f"Cannot read the attachment {format_short_repr(str(path))}: {reason}.")
