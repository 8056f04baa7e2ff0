"""Attachments in the content blocks of providers and frameworks."""

from collections.abc import Mapping
from typing import Any

from evalkit._utils.errors import ConfigError
from evalkit.core.attachments import Attachment

MEDIA_BLOCKS = frozenset(
    {
        *("image", "image_url", "input_image", "image_generation_call", "video"),
        *("audio", "input_audio", "document", "file", "input_file", "text-plain", "blob", "uri"),
        *("binary", "inline_data", "file_data", "image-url", "audio-url", "video-url"),
        "document-url",
    }
)
UNREADABLE_MEDIA = "the reply has a file that is not inline, or is over the size limit"

_DATA_KEYS = ("base64", "data", "file_data", "url", "image_url", "result", "content")


def read_media_block(block: Mapping[str, Any]) -> Attachment | None:
    """Return the file in a block of a type in `MEDIA_BLOCKS`, or `None` if it is not inline.

    OpenAI nests the fields under the block's type, Anthropic under `source`, and LangChain and
    OpenTelemetry not at all.
    """
    nested = block.get("source") or block.get(block.get("type", ""))
    fields = nested if isinstance(nested, Mapping) else block
    data = next(filter(None, map(fields.get, _DATA_KEYS)), None)
    media_type = fields.get("media_type") or fields.get("mime_type")
    try:
        if not isinstance(data, str):
            return None
        if fields.get("type") == "text":
            return Attachment(data.encode(errors="replace"), media_type=media_type)
        return Attachment.from_base64(data, media_type=media_type, name=fields.get("filename"))
    except ConfigError:
        return None
