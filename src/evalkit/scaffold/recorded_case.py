"""A recorded turn as the Python source of a regression case."""

import mimetypes

from evalkit._utils.errors import ConfigError
from evalkit._utils.redaction import Secrets
from evalkit.core.attachments import Attachment, rewrite_text
from evalkit.core.turns import DEFAULT_SENDER
from evalkit.episodes.recorded import select_turn, strip_reply
from evalkit.episodes.source import SourceFormatter
from evalkit.traces.loading import iterate_traces
from evalkit.traces.trace import Trace

_MAX_LISTED_IDS = 10


def select_trace(path: str, trace_id: str | None) -> Trace:
    """Return the trace in `path` that has `trace_id`, or else the only one."""
    ids, selected = [], None
    for trace in iterate_traces(path):
        ids.append(trace.id)
        if trace_id in (None, trace.id):
            selected = trace
    if selected is None or (trace_id is None and len(ids) > 1):
        listed = ", ".join(map(repr, ids[:_MAX_LISTED_IDS]))
        more = f" and {len(ids) - _MAX_LISTED_IDS:,} more" if len(ids) > _MAX_LISTED_IDS else ""
        raise ConfigError(f"{path} has the traces {listed}{more}. Select one with --trace-id.")
    return selected


class RecordedCase:
    """The source of a trace's turn, with `secrets` redacted.

    Attributes:
        history: An expression for each earlier message.
        prompt: The expression for the message that is sent again.
        options: The keyword arguments of `direct_episode`, other than `history`.
        reply: The expression for the recorded reply, or `None` if there is none.
        files: The content of each attachment, by the file name that the source refers to.
    """

    def __init__(self, trace: Trace, turn_index: int, secrets: Secrets, module: str) -> None:
        history, message, reply = secrets.scrub(select_turn(trace, turn_index))
        self._secrets, self._module = secrets, module
        self.files: dict[str, bytes] = {}
        format_value = SourceFormatter(self._save_attachment).format_value
        self.history = [
            format_value(item if item.reply is None else strip_reply(item.reply))
            for item in history
        ]
        self.prompt = format_value(message.text)
        self.options = []
        if message.attachments:
            self.options.append(f"attachments={format_value(message.attachments)}")
        if message.sender != DEFAULT_SENDER:
            self.options.append(f"sender={format_value(message.sender)}")
        self.reply = reply and format_value(strip_reply(reply))

    def _save_attachment(self, original: Attachment) -> str:
        """Add the attachment to `files`, and return the expression that reads it."""
        item = rewrite_text(original, self._secrets.redact)
        # A suffix from the log could make the file a module of the package.
        suffix = ".txt" if item.is_text else ".bin"
        if item.media_type.startswith(("image/", "audio/", "application/pdf")):
            suffix = mimetypes.guess_extension(item.media_type) or suffix
        name = f"{self._module}-{item.sha256[:12]}{suffix}"
        self.files[name] = item.read_bytes()
        return f'ek.Attachment(Path(__file__).with_name("{name}"), media_type="{item.media_type}")'
