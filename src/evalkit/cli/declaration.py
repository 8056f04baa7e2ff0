"""Constructors of click commands and options, with evalkit's conventions."""

import re
from collections.abc import Callable
from typing import Any, override

import click

lazy from evalkit.cli.debug_log import enable_logging


def create_option(names: str, metavar: str, help: str, **settings: Any) -> click.Option:
    """Return an option that takes a value.

    Args:
        names: The flags, separated by spaces. A name without a hyphen is the parameter's name.
        metavar: The value's placeholder in `--help`.
        help: The description in `--help`.
        **settings: Passed to `click.Option`.
    """
    return click.Option(names.split(), metavar=metavar, help=help, **settings)


def create_flag(names: str, help: str, *, default: bool | None = False) -> click.Option:
    """Return a boolean option. With `default=None`, the configuration file can set it."""
    return click.Option(names.split(), is_flag=True, default=default, help=help)


def create_argument(name: str, metavar: str, help: str, **settings: Any) -> click.Argument:
    """Return a positional argument, which is optional if `metavar` is in brackets."""
    is_required = not metavar.startswith("[")
    return click.Argument([name], is_required, help, metavar=metavar, **settings)


def define_command(
    *parameters: click.Parameter,
) -> Callable[[Callable[..., int | None]], click.Command]:
    """Return a decorator that makes a command of a function that returns its exit code.

    The function's docstring is the help. It receives `parameters` as keyword arguments, and one
    that takes several values as a list, or as `None` if it has no values.
    """
    return click.command(cls=_Command, params=list(parameters))


class _Command(click.Command):
    @override
    def invoke(self, ctx: click.Context) -> Any:
        if ctx.params.get("verbose") or ctx.find_root().params["verbose"]:
            ctx.with_resource(enable_logging())
        for name, value in ctx.params.items():
            if isinstance(value, tuple):
                ctx.params[name] = list(value) or None
        return super().invoke(ctx)


def parse_integer(text: str | int) -> int:
    """Parse an integer. It may end in `.0`, as numbers from a CI matrix or a script do."""
    try:
        return int(re.sub(r"\.0+\s*$", "", str(text)))
    except ValueError:
        raise ValueError(f"{text!r} is not an integer.") from None


def parse_percent(text: str) -> float:
    try:
        return float(text.removesuffix("%"))
    except ValueError:
        raise ValueError(f"{text!r} is not a rate. Pass a value such as 85%.") from None


def parse_fraction(text: str) -> float:
    return round(parse_percent(text) / 100, 12) if text.endswith("%") else parse_percent(text)
