"""The definition of an environment, from which each trial gets a fresh session."""

import os
from collections.abc import Callable, Iterable
from typing import Any

from evalkit._utils.errors import ConfigError
from evalkit._utils.validation import (
    format_short_repr,
    format_suggestion,
    require_callable,
    require_text,
    require_type,
)
from evalkit.environments.faults import ToolFault
from evalkit.environments.tools import ToolLike, compile_tools, merge_world_parameters
from evalkit.environments.worlds import create_world_reader, find_world_parameter
lazy from evalkit.environments.directory import DirectorySource


class Environment:
    """Tools that evalkit observes, and the state that they act on. Each trial gets a fresh one.

    Args:
        name: The name in reports.
        factory: Creates the live state, which each tool receives as its `world` parameter. It
            takes no argument or the case's world, and may return a sync or async context manager.
            Without it, the live state is the trial's copy of the world.
        tools: The functions or `Tool`s that the agent may call.
        snapshot: Converts the live state to JSON data. The default is its JSON form, and for a
            `sqlite3.Connection` its tables by primary key.

    Raises:
        ConfigError: An argument, or the signature of the factory or of a tool, is invalid.
    """

    def __init__(
        self,
        name: str,
        factory: Callable[[], object] | Callable[[Any], object] | None = None,
        *,
        tools: Iterable[ToolLike] = (),
        snapshot: Callable[[Any], object] | None = None,
    ) -> None:
        self.name = require_text("An environment's name", name)
        self.factory, self.snapshot = factory, snapshot
        self.compiled_tools = compile_tools(tools)
        self.tools = tuple(compiled.tool for compiled in self.compiled_tools.values())
        if snapshot is not None:
            require_callable("An environment's snapshot", snapshot)
        if factory is None:
            self._owner = f"the tools of environment {name!r}"
            self.world_parameter = merge_world_parameters(self.compiled_tools.values())
        else:
            if not callable(factory):
                raise ConfigError(
                    f"An environment's factory must be a function, not "
                    f"{format_short_repr(factory)}. Pass tools by keyword, as in tools=[...]."
                )
            self._owner = f"the factory of environment {name!r}"
            self.world_parameter = find_world_parameter(self._owner, factory)
        self._read_world: Callable[[str, object], object] | None = None

    @classmethod
    def from_directory(
        cls,
        path: str | os.PathLike[str],
        *,
        name: str | None = None,
        tools: Iterable[ToolLike] = (),
        exclude: str | Iterable[str] = (),
    ) -> Environment:
        """Create an environment that is a temporary copy of a directory. This is no sandbox.

        Its state is its files: a dict for each directory, and a string for each file.

        Args:
            path: The directory. Its content counts in the fingerprint of each case.
            name: The name in reports. The default is the directory's name.
            tools: Tools that the agent may call. Their `world` is the `Path` of the copy.
            exclude: `.gitignore` patterns of paths to copy but omit from the state, in addition to
                `.git` and caches such as `__pycache__`.

        Returns:
            The environment.

        Raises:
            ConfigError: `path` is not a directory, or a pattern or a tool is invalid.
        """
        source = DirectorySource(path, exclude)
        return cls(name or source.path.name or "/", source, tools=tools, snapshot=source.read_files)

    def convert_world(self, case_name: str, world: object) -> object:
        """Return `world` as the type that the factory or, without one, the tools annotate.

        Raises:
            ConfigError: The world does not fit that type.
        """
        if self.world_parameter is None:
            return world
        if self._read_world is None:
            self._read_world = create_world_reader(self._owner, self.factory, self.world_parameter)
        return self._read_world(case_name, world)

    def list_parameters(self, tool_names: Iterable[str]) -> set[str] | None:
        """List the parameters of some of the environment's tools.

        Args:
            tool_names: The tools' names.

        Returns:
            The parameters' names, or `None` if a tool is unknown or accepts any argument.
        """
        names: set[str] = set()
        for tool_name in tool_names:
            if (tool := self.compiled_tools.get(tool_name)) is None:
                return None
            schema = tool.spec.parameters
            if schema.get("additionalProperties") is not False or "patternProperties" in schema:
                return None
            names.update(schema.get("properties", ()))
        return names

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_read_world": None}

    def __fingerprint__(self) -> object:
        return (self.name, self.factory, self.tools, self.snapshot)

    def __repr__(self) -> str:
        return f"<Environment {self.name}>"


def validate_environment(environment: object, faults: Iterable[object]) -> None:
    """Raise `ConfigError` unless each fault names a tool of `environment`."""
    if environment is None:
        raise ConfigError("faults= applies to the tools of an environment. Add environment=.")
    fix = "Write ek.Environment(name, tools=[...])."
    checked = require_type("A case's environment", environment, Environment, fix)
    for fault in faults:
        name = require_type("Each of faults", fault, ToolFault).tool_name
        if name not in checked.compiled_tools:
            raise ConfigError(
                f"A fault names the tool {name!r}, which environment {checked.name!r} does not "
                f"have. {format_suggestion(name, checked.compiled_tools)}"
            )
