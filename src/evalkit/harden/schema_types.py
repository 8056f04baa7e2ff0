"""The base types of the data in a file of forged cases."""

from typing import Annotated

from pydantic import AfterValidator, BaseModel, Field

MAX_TEXT_LENGTH = 100_000


def _require_not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("it must not be empty")
    return text


Text = Annotated[str, Field(max_length=MAX_TEXT_LENGTH), AfterValidator(_require_not_blank)]


class FrozenModel(BaseModel, frozen=True, extra="forbid"):
    pass
