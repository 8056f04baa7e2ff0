"""Print docs/api.md, generated from the docstrings of the public names. `make api-docs` runs it."""

import inspect
import re
from annotationlib import Format
from collections.abc import Iterator
from enum import Enum
from functools import cached_property
from importlib import import_module
from typing import is_typeddict

SUBMODULES = ("adapters", "gate", "harden", "stats", "strategies", "testing")
HEADER = """# API reference

These are all the public names, generated from their docstrings by `make api-docs`. Everything else
is private and may change. Types are in the signatures in the source.
"""
SECTION = re.compile(
    r"^(Args|Attributes|Returns|Yields|Raises):\n((?:(?: {4}.*)?(?:\n|\Z))+)", re.M
)


def format_section(match):
    title, body = match[1], inspect.cleandoc("\n" + match[2])
    if title in ("Returns", "Yields"):
        return f"{title}: {' '.join(body.split())}\n\n"
    items = (" ".join(item.split()).partition(": ") for item in re.split(r"\n(?=\S)", body))
    prefix = "Raises " if title == "Raises" else ""
    return "".join(f"- {prefix}`{name}`: {text}\n" for name, _, text in items) + "\n"


def format_docstring(value):
    return SECTION.sub(format_section, inspect.cleandoc(value.__doc__ or "")).strip()


def format_parameter(parameter):
    default = parameter.default
    if default is not parameter.empty and not isinstance(default, str | int | float | None):
        default = () if default == () else ...
    return parameter.replace(annotation=parameter.empty, default=default)


def format_signature(name, value):
    if is_typeddict(value):
        return f"{name}({', '.join(f'{key}=' for key in sorted(value.__optional_keys__))})"
    is_uncalled = isinstance(value, type) and issubclass(value, BaseException | Enum)
    if is_uncalled or not (inspect.isroutine(value) or isinstance(value, type)):
        return name
    signature = inspect.signature(value, annotation_format=Format.STRING)
    parameters = [format_parameter(p) for p in signature.parameters.values() if p.name != "self"]
    text = str(inspect.Signature(parameters)).replace("Ellipsis", "...")
    return f"{'async ' * inspect.iscoroutinefunction(value)}{name}{text}"


def list_members(cls) -> Iterator[str]:
    if issubclass(cls, Enum):
        yield f"Values: {', '.join(f'`{member.value}`' for member in cls)}."
    for name, member in vars(cls).items():
        is_member = inspect.isroutine(member) or isinstance(member, property | cached_property)
        if is_member and not name.startswith("_") and member.__doc__:
            is_property = isinstance(member, property | cached_property)
            signature = name if is_property else format_signature(name, getattr(cls, name))
            yield f"**`.{signature}`** {format_docstring(member)}"


def render_module(module_name) -> Iterator[str]:
    module = import_module(module_name)
    yield f"## {module_name}"
    for name in sorted(module.__all__, key=lambda name: (name.lower(), name)):
        value = getattr(module, name)
        yield f"### `{name}`"
        if getattr(value, "__module__", "").startswith("evalkit") and callable(value):
            if (signature := format_signature(name, value)) != name:
                yield f"`{signature}`"
            yield format_docstring(value)
            if isinstance(value, type):
                yield from list_members(value)
        else:
            yield ALIAS_DESCRIPTIONS[name]


# Python keeps no docstring for a type alias or a constant.
ALIAS_DESCRIPTIONS = {
    "Agent": "A function, sync or async, from a `Turn` to a `str`, a `Reply` or `None`.",
    "Model": "An async function from a `ModelRequest` to a `str` or a `Reply`.",
    "Member": "What a `Suite` holds: a `Case`, a `CaseTable` or another `Suite`.",
    "Group": "The number of passes and the number of attempts of one case.",
    "DELETED": "In `changes_state`, expects that the value at a pointer was deleted.",
    "DIMENSIONS": "The default taxonomy of `Dimension` values.",
    "Transformation": "A function that rewrites the text of a case.",
}


def render_reference():
    modules = ["evalkit", *(f"evalkit.{name}" for name in SUBMODULES)]
    return "\n\n".join([HEADER.strip(), *(p for m in modules for p in render_module(m) if p)])


if __name__ == "__main__":
    print(render_reference())
