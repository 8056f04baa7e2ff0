"""Copying a case's world, and passing it to the factory of a target or of an environment."""

import copy
import gc
import inspect
from annotationlib import Format
from collections import deque
from collections.abc import Callable, Collection
from functools import partial
from operator import call, setitem
from typing import Any
lazy import pickle

lazy from pydantic import ConfigDict, ValidationError, create_model

from evalkit._utils.errors import ConfigError
from evalkit._utils.validation import format_short_repr, format_validation_error


def create_world_copier(world: object) -> Callable[[], Any]:
    """Return a function that makes deep copies of `world`, faster than `copy.deepcopy` does."""
    if (copier := _create_json_copier(world)) is not None:
        return copier
    try:
        return partial(pickle.loads, pickle.dumps(world))
    except pickle.PicklingError, TypeError, AttributeError:  # A local class, for example.
        return partial(copy.deepcopy, world)


def _create_json_copier(world: Any) -> Callable[[], Any] | None:
    """Copy each container shallowly, then link the copies. Return `None` for any other data.

    The copies share their scalars, which also makes comparing them faster.
    """
    if type(world) not in (dict, list):
        return None
    containers, parent_indexes, keys = [world], [], []
    for index, container in enumerate(containers):
        for key, item in container.items() if type(container) is dict else enumerate(container):
            if type(item) in (dict, list):
                containers.append(item)
                parent_indexes.append(index)
                keys.append(key)
            elif item is not None and type(item) not in (str, int, float, bool):
                return None
    copy_methods = [container.copy for container in containers]

    def copy_world() -> Any:
        is_collecting = gc.isenabled()
        gc.disable()  # A burst of containers triggers full collections, which triple the cost.
        try:
            copies = list(map(call, copy_methods))
        finally:
            if is_collecting:
                gc.enable()
        parents = map(copies.__getitem__, parent_indexes)
        deque(map(setitem, parents, keys, copies[1:], strict=True), maxlen=0)
        return copies[0]

    return copy_world


def find_world_parameter(
    owner: str, factory: Callable[..., object], exclude: Collection[str] = ()
) -> inspect.Parameter | None:
    """Return the parameter of `factory` that takes the world, if it has one.

    Args:
        owner: Names the factory in errors, as in "the factory of target 'a'".
        factory: The factory.
        exclude: The names of the parameters that receive something else.
    """
    signature = inspect.signature(factory, annotation_format=Format.FORWARDREF)
    parameters = [p for p in signature.parameters.values() if p.name not in exclude]
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    required = [
        p
        for p in parameters
        if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    subject = owner[0].upper() + owner[1:]
    if required not in ([], positional[:1]):
        raise ConfigError(
            f"{subject} needs {', '.join(p.name for p in required)}, but it "
            "is called with no argument or with the case's world. Bind the rest with partial."
        )
    names = [p.name for p in parameters if p.name not in getattr(factory, "keywords", ())]
    if not required and "world" in names and [p.name for p in positional[:1]] != ["world"]:
        raise ConfigError(
            f"{subject} would never be given the case's world. Make `world` "
            "its first parameter, and not keyword-only."
        )
    # `lambda flaw=flaw: ...` binds a value, and does not ask for the world.
    return next((p for p in positional[:1] if required or p.name == "world"), None)


def create_world_reader(
    owner: str, factory: Callable[..., object] | None, parameter: inspect.Parameter
) -> Callable[[str, object], object]:
    """Return a function that converts a case's name and world to the argument for `parameter`.

    Without a `factory`, the parameter's annotation must already be evaluated.
    """
    validate = _create_world_validator(owner, factory, parameter)

    def read_world(case: str, world: object) -> object:
        if world is None and parameter.default is not parameter.empty:
            return None
        try:
            return validate(world)
        except ValidationError as error:
            description = "no world" if world is None else f"the world {format_short_repr(world)}"
            raise ConfigError(
                f"Case {case} has {description}, which does not fit {owner} ({parameter}): "
                f"{format_validation_error(error)}. "
                "Correct the case's world=, or give the parameter a default and name it `world`."
            ) from error

    return read_world


def _create_world_validator(
    owner: str, factory: Callable[..., object] | None, parameter: inspect.Parameter
) -> Callable[[object], object]:
    if parameter.annotation is parameter.empty:
        return lambda world: world
    try:
        if factory is not None:
            parameter = inspect.signature(factory, eval_str=True).parameters[parameter.name]
    except NameError as error:
        raise ConfigError(
            f"The annotations of {owner} cannot be read: {error}. "
            "Define or import that name at the top level of the factory's module."
        ) from error

    # TypeAdapter rejects a config for a model or dataclass, so the world is made a field.
    annotation: Any = parameter.annotation
    config = ConfigDict(arbitrary_types_allowed=True)
    model: Any = create_model("World", __config__=config, world=(annotation, ...))
    return lambda world: model(world=world).world
