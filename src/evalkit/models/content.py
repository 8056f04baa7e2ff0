"""A message's text and attachments, as the content parts of each protocol."""

from collections.abc import Callable
from typing import Any

from evalkit._utils.errors import ModelError
from evalkit.core.attachments import Attachment, decode_text, describe_attachment
from evalkit.models.request import ModelMessage

type _Part = dict[str, Any]

_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_PDF = "application/pdf"
# A file's own name could reveal the expected answer.
_PDF_NAME = "attachment.pdf"
_AUDIO_FORMATS = {"audio/wav": "wav", "audio/mpeg": "mp3"}


def write_chat_content(message: ModelMessage) -> str | list[_Part]:
    return _write_content(message, "OpenAI's chat completions", "text", _write_chat_part)


def write_responses_content(message: ModelMessage) -> str | list[_Part]:
    return _write_content(message, "OpenAI's Responses API", "input_text", _write_responses_part)


def write_anthropic_content(message: ModelMessage) -> str | list[_Part]:
    return _write_content(message, "Anthropic's Messages API", "text", _write_anthropic_part)


def require_user_attachments(messages: tuple[ModelMessage, ...]) -> None:
    """Reject an attachment in a system or assistant message, which no protocol takes."""
    for message in messages:
        if message.attachments and message.role != "user":
            raise ModelError(
                f"The attachment {describe_attachment(message.attachments[0])} is in a message "
                f"with the role {message.role!r}, and only a user's message can have one."
            )


def _write_content(
    message: ModelMessage,
    api_name: str,
    text_type: str,
    write_part: Callable[[Attachment], _Part | None],
) -> str | list[_Part]:
    if not message.attachments:
        return message.content
    parts = [{"type": text_type, "text": message.content}] if message.content.strip() else []
    for attachment in message.attachments:
        if attachment.is_text and (text := decode_text(attachment)) is not None:
            label = f"[Attachment of type {attachment.media_type}]"
            parts.append({"type": text_type, "text": f"{label}\n{text}"})
        elif part := write_part(attachment):
            parts.append(part)
        else:
            raise ModelError(
                f"{api_name} cannot take the attachment {describe_attachment(attachment)}. "
                "Convert it to PNG, JPEG, PDF or UTF-8 text, or use a model that takes it."
            )
    return parts


def _write_chat_part(attachment: Attachment) -> _Part | None:
    if attachment.media_type in _IMAGE_TYPES:
        return {"type": "image_url", "image_url": {"url": attachment.to_data_url()}}
    if attachment.media_type == _PDF:
        file = {"filename": _PDF_NAME, "file_data": attachment.to_data_url()}
        return {"type": "file", "file": file}
    if audio_format := _AUDIO_FORMATS.get(attachment.media_type):
        audio = {"data": attachment.to_base64(), "format": audio_format}
        return {"type": "input_audio", "input_audio": audio}
    return None


def _write_responses_part(attachment: Attachment) -> _Part | None:
    if attachment.media_type in _IMAGE_TYPES:
        return {"type": "input_image", "image_url": attachment.to_data_url(), "detail": "auto"}
    if attachment.media_type == _PDF:
        return {"type": "input_file", "filename": _PDF_NAME, "file_data": attachment.to_data_url()}
    return None


def _write_anthropic_part(attachment: Attachment) -> _Part | None:
    if attachment.media_type not in (*_IMAGE_TYPES, _PDF):
        return None
    source = {"type": "base64", "media_type": attachment.media_type, "data": attachment.to_base64()}
    return {"type": "document" if attachment.media_type == _PDF else "image", "source": source}
