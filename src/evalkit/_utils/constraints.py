"""Numeric annotations whose bounds the codec enforces on untrusted data.

A `frozendict` in `Annotated` holds keys of a pydantic core schema, so no pydantic import is needed.
"""

from typing import Annotated

type Count = Annotated[int, frozendict(ge=0)]
type PositiveCount = Annotated[int, frozendict(ge=1)]
type Amount = Annotated[float, frozendict(ge=0, allow_inf_nan=False)]
type UnixTime = Annotated[float, frozendict(ge=0, lt=2e11)]
