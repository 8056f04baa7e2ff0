"""Serializers for functions, methods and modules, with the values that they refer to."""

import builtins
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec, resolve_name
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from evalkit.fingerprints.declarations import DEPENDENCIES_ATTRIBUTE, Dependencies
from evalkit.fingerprints.external_reads import ImportedName, UndeclaredRead, detect_reads
from evalkit.fingerprints.objects import create_fields_reader, serialize_class
from evalkit.fingerprints.ownership import get_library_name, is_users_module, is_users_namespace
from evalkit.fingerprints.source import (
    CodeAnalysis,
    analyze_function,
    digest_initializer,
    digest_module_source,
)
from evalkit.fingerprints.state import exclude_state, is_accumulator, record_state_gap
from evalkit.fingerprints.syntax import Chain, Import
from evalkit.fingerprints.walk import HAS_ITERATION, Fields, Serializer, Walk

UNBOUND = object()

_PATH_MODULES = {"posixpath": "os.path", "ntpath": "os.path"}

# By the ids of the code and of the globals. Holding the globals keeps their id from being reused.
_read_cache: dict[tuple[int, int], tuple[object, list[UndeclaredRead]]] = {}


class Binding(NamedTuple):
    """A name that code reads, and where it was looked up."""

    label: str
    namespace: Mapping[str, object]
    name: str
    value: object
    effective_value: object = None  # The part of `value` that counts, if not all of it does.
    order_depth: int | None = None  # As for `Walk.serialize_with_order`.


def select_code_serializer(kind: type) -> Serializer:
    """Return the serializer for a function, method, module or callable object type."""
    if kind is FunctionType:
        return _serialize_function
    if kind is MethodType:
        return _serialize_method
    return _serialize_module if issubclass(kind, ModuleType) else _serialize_callable_object


def _serialize_function(walk: Walk, function: FunctionType) -> str:
    if not is_users_namespace(function.__globals__):
        return _serialize_library_function(walk, function)
    code = analyze_function(function)
    if code.gap:
        walk.annotations.append(code.gap)
    if code.order_usage.has_iteration:
        walk.annotations.append(HAS_ITERATION)
    _record_reads(walk, function, code)
    if code.globals or code.imports:
        walk.definitions[id(code), id(function.__globals__)] = function
    text = f"def {code.digest}("
    for name, value in _list_defaults(function):
        text += f"{name}={_serialize_captured_value(walk, code, name, value)}"
    for name, cell in zip(code.compiled.co_freevars, function.__closure__ or (), strict=True):
        if name not in code.chains:
            continue
        if (name,) in code.assigned:
            text += f"{name}:{record_state_gap(walk, name, code)}"
        else:
            text += (
                f"{name}:{_serialize_captured_value(walk, code, name, _get_cell_contents(cell))}"
            )
    for name, value in sorted(vars(function).items()):
        if any(chain[1:] == (name,) for chain in code.assigned | code.mutated):
            record_state_gap(walk, name, code)
        elif not name.startswith("__"):
            text += f".{name}={walk.serialize_variable(name, code.label, value, 0)}"
    return f"{text})"


def iterate_bindings(walk: Walk, function: FunctionType) -> Iterator[Binding]:
    """Yield the globals that `function` reads, and its imports from the user's modules."""
    usage = analyze_function(function).order_usage
    for binding in _find_bindings(walk, function):
        yield binding._replace(order_depth=usage.get_depth(binding.label))


def get_global(namespace: Mapping[str, object], name: str, *, is_legacy: bool = False) -> object:
    """Return the value of a global. A `lazy import` is resolved, as its first use would do."""
    value: Any = namespace.get(name, UNBOUND)
    if type(value).__name__ == "lazy_import" and not is_legacy:
        with suppress(Exception):  # It stays a gap.
            return value.resolve()
    return value


def _record_reads(walk: Walk, function: FunctionType, code: CodeAnalysis) -> None:
    """Record what the function is declared to read, and each read that is not declared."""
    if walk.is_legacy or not walk.detects_reads:
        return
    declared = vars(function).get(DEPENDENCIES_ATTRIBUTE)
    if declared is not None:
        walk.annotations.append(declared)
    key = id(code), id(function.__globals__)
    if key not in _read_cache:  # This runs for each row of a table.
        _read_cache[key] = function.__globals__, _find_reads(function, code)
    for read in _read_cache[key][1]:
        if getattr(declared or Dependencies(), read.kind) is None:
            walk.annotations.append(read)


def _find_reads(function: FunctionType, code: CodeAnalysis) -> list[UndeclaredRead]:
    compiled = code.compiled
    cells = map(_get_cell_contents, function.__closure__ or ())
    local_values = {
        **dict.fromkeys((*compiled.co_varnames, *compiled.co_cellvars)),
        **dict(zip(compiled.co_freevars, cells, strict=True)),
        **dict(_list_defaults(function)),
        **{each.alias: ImportedName(".".join((each.module, *each.path))) for each in code.imports},
    }

    def resolve(name: str) -> object:
        if name in local_values:
            return local_values[name]
        value = get_global(function.__globals__, name) if name in code.globals else None
        return getattr(builtins, name, None) if value is UNBOUND else value

    location = compiled.co_name, compiled.co_filename, compiled.co_firstlineno
    expressions = dict(detect_reads(code.references, resolve))
    return [UndeclaredRead(kind, text, *location) for kind, text in expressions.items()]


def _find_bindings(walk: Walk, function: FunctionType) -> Iterator[Binding]:
    code, namespace = analyze_function(function), function.__globals__
    for name in code.globals:
        value = get_global(namespace, name, is_legacy=walk.is_legacy)
        start = Binding(name, namespace, name, value)
        if (name,) in code.assigned or is_accumulator(code, (name,), start.value):
            record_state_gap(walk, name, code)
            walk.annotations += digest_initializer(namespace, name)
        elif (effective_value := exclude_state(walk, start.value, code, name)) is not start.value:
            yield start._replace(effective_value=effective_value)
        else:
            yield from _follow_attribute_paths(start, code.chains[name])
    for each in code.imports:
        if module := _import_users_module(walk, code, each, namespace.get("__package__")):
            start = Binding(each.alias, {"": module}, "", module)
            paths = [each.path + path for path in code.chains.get(each.alias, ())]
            yield from _follow_attribute_paths(start, paths)


def _serialize_captured_value(walk: Walk, code: CodeAnalysis, name: str, value: object) -> str:
    if type(value) is ModuleType:
        ends = _follow_attribute_paths(Binding(name, {}, name, value), code.chains.get(name, []))
        get_depth = code.order_usage.get_depth
        return "".join(
            walk.serialize_variable(end.label, code.label, end.value, get_depth(end.label))
            for end in ends
        )
    if is_accumulator(code, (name,), value):
        return record_state_gap(walk, name, code)
    effective_value = exclude_state(walk, value, code, name)
    return walk.serialize_variable(
        name, code.label, effective_value, code.order_usage.get_depth(name)
    )


def _list_defaults(function: FunctionType) -> list[tuple[str, object]]:
    defaults: list[tuple[str, object]] = []
    if values := function.__defaults__:
        names = function.__code__.co_varnames[: function.__code__.co_argcount]
        defaults += zip(reversed(names), reversed(values), strict=False)
    if function.__kwdefaults__:
        defaults += function.__kwdefaults__.items()
    return defaults


def _get_cell_contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # The enclosing function has not assigned it yet.
        return UNBOUND


def _follow_attribute_paths(start: Binding, paths: list[Chain]) -> Iterator[Binding]:
    """Follow each attribute path for as long as it leads through the user's modules."""
    ends: dict[str, Binding] = {}
    for path in paths:
        end = start
        for name in path:
            if not isinstance(end.value, ModuleType) or not is_users_namespace(vars(end.value)):
                break
            value = UNBOUND if name.startswith("__") else getattr(end.value, name, UNBOUND)
            end = Binding(f"{end.label}.{name}", vars(end.value), name, value)
        ends[end.label] = end
    return iter(ends.values())


def _import_users_module(
    walk: Walk, code: CodeAnalysis, statement: Import, package: Any
) -> ModuleType | None:
    """Import a module of the user's, as the function will. Libraries are left unloaded."""
    try:
        name = resolve_name(statement.loads, package)
        spec = find_spec(name.partition(".")[0])
        if spec is not None:
            location = spec.origin or next(iter(spec.submodule_search_locations or ()), None)
            if not is_users_module(spec.name, location):
                return None
        __import__(name, fromlist=statement.path)
        return import_module(statement.module, package)
    except Exception as error:
        cause = type(error).__name__
        walk.annotations.append(
            f"{code.label} imports {statement.loads}, which did not load ({cause})."
        )
        return None


def _serialize_library_function(walk: Walk, function: FunctionType) -> str:
    attributes = vars(function)
    if "__wrapped__" in attributes:
        # `registry` holds the other implementations of a `singledispatch` function.
        others = walk.serialize(attributes["registry"]) if "registry" in attributes else ""
        return walk.serialize(attributes["__wrapped__"]) + others
    # A function that a library builds keeps the user's arguments in its closure.
    name = get_library_name(function)
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    captured = [
        walk.serialize_variable(n, name, _get_cell_contents(cell))
        for n, cell in cells
        if n != "__class__"
    ]
    return f"{name}({''.join(captured)})"


def _serialize_callable_object(walk: Walk, value: Any) -> str:
    return _serialize_receiver(walk, value, type(value).__call__)


def _serialize_method(walk: Walk, method: MethodType) -> str:
    function = method.__func__
    return (
        f"method {walk.serialize(function)}{_serialize_receiver(walk, method.__self__, function)}"
    )


def _serialize_receiver(walk: Walk, value: object, method: object) -> str:
    """Serialize `value` without the counters and logs that `method` updates in it."""
    order_depth = None
    if isinstance(method, FunctionType) and is_users_namespace(method.__globals__):
        code = analyze_function(method)
        receiver_name = "".join(code.compiled.co_varnames[:1])
        order_depth = code.order_usage.get_depth(receiver_name)
        stateless = exclude_state(walk, value, code, receiver_name)
        if stateless is not value:
            return walk.serialize_with_order(stateless, order_depth)
    read_fields = (
        None if hasattr(type(value), "__fingerprint__") else create_fields_reader(type(value))
    )
    if read_fields is None or isinstance(value, type):
        return walk.serialize_with_order(value, order_depth)
    return serialize_class(walk, type(value)) + walk.serialize_with_order(
        Fields(read_fields(value)), order_depth
    )


def _serialize_module(walk: Walk, module: ModuleType) -> str:
    if is_users_namespace(vars(module)):
        walk.annotations.append(digest_module_source(vars(module)))
        return walk.record_gap("is a module used as a whole, so only its own source is covered")
    return f"module {_PATH_MODULES.get(module.__name__, module.__name__)};"
