"""`attrs.frozen`, with `__eq__`, `__hash__` and `__repr__` that are not compiled for each class.

Compiling those methods for the classes that a run imports takes a tenth of its cold start.
"""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from reprlib import recursive_repr
from typing import TYPE_CHECKING, Any

import attrs


def _define_record(cls: Any = None, *, eq: bool = True, repr: bool = True, **options: Any) -> Any:
    if cls is None:
        return partial(_define_record, eq=eq, repr=repr, **options)
    cls = attrs.frozen(cls, eq=False, repr=False, **options)
    if repr and "__repr__" not in vars(cls):
        cls.__repr__ = _format_record
    if eq and "__eq__" not in vars(cls):
        fields = attrs.fields(cls)
        get_values = _create_getter([field for field in fields if field.eq])
        get_hashed_values = _create_getter([f for f in fields if f.eq and f.hash is not False])
        cls.__eq__ = lambda self, other: (
            get_values(self) == get_values(other) if type(other) is type(self) else NotImplemented
        )
        cls.__hash__ = lambda self: hash(get_hashed_values(self))
    return cls


def _create_getter(fields: list[attrs.Attribute[Any]]) -> Callable[[object], object]:
    return attrgetter("__class__", *[field.name for field in fields])


@recursive_repr()
def _format_record(record: Any) -> str:
    arguments = [
        f"{field.name}={(repr if field.repr is True else field.repr)(getattr(record, field.name))}"
        for field in attrs.fields(type(record))
        if field.repr
    ]
    return f"{type(record).__qualname__.rpartition('>.')[2]}({', '.join(arguments)})"


if TYPE_CHECKING:  # Type checkers understand converters and private fields only in attrs' own.
    from attrs import frozen as frozen
else:
    frozen = _define_record
