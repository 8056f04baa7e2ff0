"""Conversion of what users pass as a model to a `Model`."""

from typing import Any, Protocol

from evalkit.models.invoke import require_model
from evalkit.models.request import Model
lazy from evalkit.models.pydantic_model import PydanticAIModel


class _PydanticAIInterface(Protocol):
    """The part of `pydantic_ai.models.Model` that identifies it without the extra installed."""

    @property
    def model_name(self) -> str: ...

    def prepare_request(self, model_settings: Any, model_request_parameters: Any, /) -> Any: ...


type ModelLike = Model | _PydanticAIInterface


def to_model(argument: str, value: ModelLike) -> Model:
    """Return `value` as a `Model`, or raise a `ConfigError` that names `argument`."""
    if any(
        (cls.__module__, cls.__name__) == ("pydantic_ai.models", "Model")
        for cls in type(value).__mro__
    ):
        return PydanticAIModel(value)
    require_model(argument, value)
    return value  # type: ignore[return-value]
