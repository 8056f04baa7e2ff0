"""Typed Python functions as an agent's tools."""

import inspect
import keyword
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple, NotRequired, TypedDict

import attrs
lazy from jsonschema import Draft202012Validator, SchemaError
lazy from jsonschema.validators import validator_for
lazy from mcp import StdioServerParameters
lazy from pydantic import PydanticUserError, TypeAdapter, ValidationError, with_config
lazy from pydantic_core import to_jsonable_python
lazy from referencing import Registry

from evalkit._utils.errors import ConfigError
from evalkit._utils.json_value import to_json_value
from evalkit._utils.records import frozen
from evalkit._utils.validation import (
    format_short_repr,
    format_suggestion,
    format_validation_error,
    parse_names,
    require_callable,
    require_extra,
    require_positive,
    require_type,
)
from evalkit.core.messages import UNPARSED_ARGUMENTS
from evalkit.core.tool_calls import ADDED_FIELD, CallStatus, ToolCall, ToolSpec
from evalkit.core.tool_set import ToolError
lazy from evalkit.environments.mcp_client import McpServer, list_mcp_tools

WORLD_PARAMETER = "world"

# The names that both OpenAI and Anthropic accept.
_TOOL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_TYPES_BY_SCHEMA_NAME = {
    "string": str,
    "integer": int,
    "number": float,
    "boolean": bool,
    "array": list,
    "object": dict,
}


@frozen
class Tool:
    """A sync or async function that an agent may call.

    Its annotations describe its arguments to the model. A parameter named `world` is hidden from
    the model, and receives the environment's live state or, outside an environment, the trial's
    copy of the case's world.

    Args:
        function: The function to call.
        needs_approval: Whether a call stays pending until the episode approves or denies it.
        name: The tool's name. The default is the function's name.
        description: The tool's description. The default is the function's docstring.
        timeout: The seconds after which a call fails and the agent continues. An async function
            is cancelled. A sync one cannot be, and may still take effect.
        parameters: A JSON Schema that describes and validates the arguments, in place of the
            annotations. The function receives them unconverted, by keyword.

    Raises:
        ConfigError: If `function` is not callable, or `name` is not valid for model APIs.
    """

    function: Callable[..., object]
    needs_approval: bool = attrs.field(default=False, kw_only=True)
    name: str = attrs.field(default="", kw_only=True)
    description: str = attrs.field(default="", kw_only=True)
    timeout: float | None = attrs.field(default=None, kw_only=True, metadata=ADDED_FIELD)
    parameters: Mapping[str, Any] | None = attrs.field(
        default=None, kw_only=True, hash=False, metadata=ADDED_FIELD
    )

    def __attrs_post_init__(self) -> None:
        require_callable("A tool", self.function)
        require_type("needs_approval", self.needs_approval, bool)
        if self.timeout is not None:
            require_positive("A tool's timeout", self.timeout)
        function: object = self.function
        while isinstance(function, partial):
            function = function.func
        object.__setattr__(self, "name", self.name or getattr(function, "__name__", ""))
        object.__setattr__(self, "description", self.description or inspect.getdoc(function) or "")
        if not _TOOL_NAME.fullmatch(self.name):
            raise ConfigError(
                f"A tool's name is up to 64 letters, digits, _ and -, "
                f"not {format_short_repr(self.name)}. Write ek.Tool(function, name=...)."
            )

    @classmethod
    def from_mcp(
        cls,
        server: str | Sequence[str | os.PathLike[str]] | StdioServerParameters,
        *,
        env: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
        needs_approval: str | Iterable[str] = (),
        timeout: float | None = None,
    ) -> list[Tool]:
        """Connect to an MCP server, and return its tools. This needs the `mcp` extra.

        Each trial opens its own connection at its first call, and closes it when it ends. For a
        command, that is a new process.

        Args:
            server: A streamable HTTP URL, or the program and arguments of a stdio server. In
                those and in `env`, `{directory}` is the trial's directory, or else an empty one.
            env: Environment variables for a command, besides a minimal set.
            headers: Headers for each request to a URL.
            needs_approval: The names of the tools whose calls stay pending until approved.
            timeout: The seconds after which a call fails. The first includes connecting.

        Returns:
            A `Tool` for each of the server's tools.

        Raises:
            ConfigError: The extra is missing, an argument is invalid, or the server fails.
        """
        require_extra("mcp", "mcp", "Tool.from_mcp")
        approval_names = parse_names("needs_approval", needs_approval) if needs_approval else ()
        tools = [
            cls(**fields, needs_approval=fields["name"] in approval_names, timeout=timeout)
            for fields in list_mcp_tools(McpServer.parse(server, env, headers))
        ]
        names = [tool.name for tool in tools]
        for name in set(approval_names).difference(names):
            raise ConfigError(
                f"needs_approval names {name!r}, which the MCP server does not have. "
                f"{format_suggestion(name, names)}"
            )
        return tools


type ToolLike = Tool | Callable[..., object]


class InvalidArgumentsError(Exception):
    """The arguments do not match the tool's signature. The message is sent to the model."""


class BoundCall(NamedTuple):
    """A validated call. `call.arguments` is the JSON form of what `execute` passes to the tool."""

    call: ToolCall
    execute: Callable[[], object]


class CompiledTool:
    """A tool with the validator and the JSON Schema that are derived from its signature.

    `signature` has the parameters that the agent passes, and `world` is the hidden one.
    """

    def __init__(self, tool: Tool) -> None:
        self.tool = tool
        parameters = _read_parameters(tool)
        self.world = parameters.pop(WORLD_PARAMETER, None)
        self._validator: Any = None
        if tool.parameters is not None:
            schema = to_json_value(tool.parameters)
            self._validator = _create_validator(tool.name, schema)
            self.spec = ToolSpec(tool.name, tool.description, schema)
            self.signature = _build_signature(schema)
            return
        self.signature = inspect.Signature(
            [p.replace(annotation=_get_annotation(p)) for p in parameters.values()]
        )
        self._defaults = _collect_defaults(parameters)
        fields = {name: _get_field_type(parameter) for name, parameter in parameters.items()}
        arguments: Any = with_config(extra="forbid")(TypedDict(tool.name, fields))  # type: ignore[operator]
        try:
            self._adapter: TypeAdapter[dict[str, Any]] = TypeAdapter(arguments)
            self.spec = ToolSpec(tool.name, tool.description, self._adapter.json_schema())
        except PydanticUserError as error:
            raise ConfigError(
                f"A parameter of the tool {tool.name} has a type that a model cannot give as JSON. "
                f"Bind it with partial, or take it from `world`. {error.message.split('. ')[0]}."
            ) from error

    def __reduce__(self) -> tuple[type[CompiledTool], tuple[Tool]]:
        return CompiledTool, (self.tool,)

    def bind(self, call: ToolCall, world: object) -> BoundCall:
        """Convert the arguments of `call` to the annotated types.

        Raises:
            InvalidArgumentsError: If they do not match the signature.
        """
        if UNPARSED_ARGUMENTS in call.arguments:
            raise InvalidArgumentsError("The arguments are not a JSON object.")
        if self._validator is not None:
            return self._bind_by_schema(call, world)
        try:
            # A copy, or a tool that changes a list would change the record of its call.
            values = self._adapter.validate_python(to_json_value(call.arguments))
            for name, value in values.items():
                if isinstance(value, Iterator):  # Validated lazily, and readable only once.
                    values[name] = list(value)
        except ValidationError as error:
            message = format_validation_error(error, limit=error.error_count())
            raise InvalidArgumentsError(message) from None
        received = self._adapter.dump_python(values, by_alias=True, warnings=False)
        received |= {name: value for name, value in self._defaults.items() if name not in values}
        arguments = to_json_value(_convert_for_record(received))
        raw_arguments = None if arguments == call.arguments else call.arguments
        if self.world is not None:
            values[WORLD_PARAMETER] = world
        return BoundCall(
            attrs.evolve(call, arguments=arguments, raw_arguments=raw_arguments),
            partial(self.tool.function, **values),
        )

    def bind_or_fail(self, call: ToolCall, world: object) -> BoundCall | ToolCall:
        """Like `bind`, but return `call` as failed if its arguments are invalid."""
        try:
            return self.bind(call, world)
        except InvalidArgumentsError as error:
            reason = f"Invalid arguments. {error}"
        except Exception as error:  # Raised by a user's validator.
            reason = format_tool_error(error)
        return attrs.evolve(call, status=CallStatus.FAILED, result=reason)

    def _bind_by_schema(self, call: ToolCall, world: object) -> BoundCall:
        errors = self._validator.iter_errors(call.arguments)
        if problems := [f"{error.json_path}: {error.message}" for error in errors]:
            raise InvalidArgumentsError("; ".join(problems))
        values = to_json_value(call.arguments)
        # `partial` would let an argument replace a keyword that the user bound.
        reserved = {*getattr(self.tool.function, "keywords", ()), self.world and WORLD_PARAMETER}
        for name in reserved.intersection(values):
            raise InvalidArgumentsError(f"{name}: Extra inputs are not permitted")
        if self.world is not None:
            values[WORLD_PARAMETER] = world
        return BoundCall(call, partial(self.tool.function, **values))


def format_tool_error(error: BaseException) -> str:
    """Return the result that the agent receives for a tool that raised `error`."""
    return str(error) if isinstance(error, ToolError) else f"{type(error).__name__}: {error}"


def format_timeout(timeout: float | None) -> str:
    return f"The call timed out after {timeout:g} s. It may have taken effect."


def _create_validator(tool_name: str, schema: Any) -> Any:
    if not isinstance(schema, dict) or schema.get("type") != "object":
        raise ConfigError(
            f'parameters= of the tool {tool_name} must be a JSON Schema with "type": "object", '
            f"not {format_short_repr(schema)}."
        )
    validator_class = validator_for(schema, default=Draft202012Validator)
    try:
        validator_class.check_schema(schema)
    except SchemaError as error:
        raise ConfigError(
            f"parameters= of the tool {tool_name} is not a valid JSON Schema: "
            f"{error.json_path}: {error.message}."
        ) from None
    return validator_class(schema, registry=Registry())  # An empty registry fetches no `$ref`.


def _build_signature(schema: dict[str, Any]) -> inspect.Signature:
    """Approximate `schema` for frameworks that read signatures. `ToolSpec` has the exact one."""
    parameters = []
    for name, item in schema.get("properties", {}).items():
        if name.isidentifier() and not keyword.iskeyword(name):
            type_name = item.get("type") if isinstance(item, dict) else None
            parameters.append(
                inspect.Parameter(
                    name,
                    inspect.Parameter.KEYWORD_ONLY,
                    default=inspect.Parameter.empty if name in schema.get("required", ()) else None,
                    annotation=_TYPES_BY_SCHEMA_NAME.get(str(type_name), Any),
                )
            )
    return inspect.Signature(parameters)


def _convert_for_record(value: object) -> object:
    """Keep a `Decimal` a number where that is exact, and leave nested iterators unread."""
    if isinstance(value, dict):
        return {key: _convert_for_record(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_convert_for_record(item) for item in value]
    if isinstance(value, Decimal) and value.is_finite() and Decimal(repr(float(value))) == value:
        return int(value) if value == value.to_integral_value() else float(value)
    return "<iterator>" if isinstance(value, Iterator) else value


def _collect_defaults(parameters: dict[str, inspect.Parameter]) -> dict[str, object]:
    """Return the default values that are data. Clients and sentinels are not recorded."""
    defaults = {}
    for name, parameter in parameters.items():
        if parameter.default is not parameter.empty and not isinstance(parameter.default, Iterator):
            with suppress(ValueError):
                to_jsonable_python(parameter.default)
                defaults[name] = parameter.default
    return defaults


def _read_parameters(tool: Tool) -> dict[str, inspect.Parameter]:
    try:
        signature = inspect.signature(tool.function, eval_str=True)
    except (NameError, ValueError) as error:
        raise ConfigError(
            f"The signature of the tool {tool.name} cannot be read: {error}. Give a Python "
            "function whose annotations are defined at the top level of its module."
        ) from error
    bound_keywords = tool.function.keywords if isinstance(tool.function, partial) else {}
    for parameter in signature.parameters.values() if tool.parameters is None else ():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise ConfigError(
                f"The tool {tool.name} takes `{parameter}`, but a model gives each argument by "
                "name. Wrap it in a function with named parameters."
            )
    return {name: p for name, p in signature.parameters.items() if name not in bound_keywords}


def _get_annotation(parameter: inspect.Parameter) -> Any:
    return Any if parameter.annotation is parameter.empty else parameter.annotation


def _get_field_type(parameter: inspect.Parameter) -> object:
    annotation = _get_annotation(parameter)
    return annotation if parameter.default is parameter.empty else NotRequired[annotation]


def compile_tools(items: Any) -> dict[str, CompiledTool]:
    tools: dict[str, CompiledTool] = {}
    for item in items if isinstance(items, Iterable) and not isinstance(items, str) else [items]:
        tool = item if isinstance(item, Tool) else Tool(item)
        if tool.name in tools:
            raise ConfigError(
                f"Two tools are named {tool.name!r}. Rename one with ek.Tool(function, name=...)."
            )
        tools[tool.name] = CompiledTool(tool)
    return tools


def merge_world_parameters(tools: Iterable[CompiledTool]) -> inspect.Parameter | None:
    """Return the tools' shared `world` parameter. It is optional only if all of theirs are."""
    parameters = [tool.world for tool in tools if tool.world is not None]
    if not parameters:
        return None
    empty = inspect.Parameter.empty
    annotations = [
        parameter.annotation for parameter in parameters if parameter.annotation is not empty
    ]
    for conflict in (annotation for annotation in annotations if annotation != annotations[0]):
        raise ConfigError(
            "The tools share one world, but annotate it as "
            f"{format_short_repr(annotations[0])} and as {format_short_repr(conflict)}. "
            "Use one type."
        )
    is_required = any(parameter.default is empty for parameter in parameters)
    return inspect.Parameter(
        WORLD_PARAMETER,
        inspect.Parameter.POSITIONAL_OR_KEYWORD,
        default=empty if is_required else parameters[0].default,
        annotation=annotations[0] if annotations else empty,
    )
