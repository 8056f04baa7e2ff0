"""Detection of a user's conversion function that drops part of a turn."""

import json

import attrs

from evalkit._utils.errors import ServiceError
from evalkit._utils.json_value import list_strings, to_json_value
from evalkit._utils.validation import format_short_repr
from evalkit.core.attachments import ReadTracker
from evalkit.core.turns import Turn


class DeliveryCheck:
    """Verifies that a function's result has a turn's attachments and its recorded history.

    Args:
        turn: The turn to convert. Pass `self.turn` to the function.
        is_first: Whether it is the first of its conversation, so that any history is recorded.
        parameter: The function's parameter name, for the error message.
    """

    def __init__(self, turn: Turn, is_first: bool, parameter: str) -> None:
        self._tracker, self._parameter = ReadTracker(), parameter
        self._history = turn.history if is_first else ()
        self.turn = turn
        if turn.attachments or self._history:
            track = self._tracker.track
            history = [attrs.evolve(m, attachments=track(m.attachments)) for m in self._history]
            self.turn = attrs.evolve(
                turn, attachments=track(turn.attachments), history=tuple(history) or turn.history
            )

    def verify(self, payload: object) -> None:
        """Raise `ServiceError` if the function that returned `payload` dropped something."""
        if unread := self._tracker.describe_unread():
            raise ServiceError(
                f"The {self._parameter} function did not read the attachment {unread}, so the "
                "agent would not receive it. Send turn.attachments, as with to_base64()."
            )
        if not self._history:
            return
        content = "\n".join(list_strings(to_json_value(payload)))
        for message in self._history:
            text = message.text.strip()
            forms = (text, json.dumps(text)[1:-1], json.dumps(text, ensure_ascii=False)[1:-1])
            if not any(form in content for form in forms):
                raise ServiceError(
                    f"The {self._parameter} function left out the recorded message "
                    f"{format_short_repr(text)}, so the agent would not receive the history. "
                    "Send turn.history."
                )
