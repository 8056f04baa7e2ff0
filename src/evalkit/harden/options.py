"""The options of a hardening loop, from Python, flags and the `harden` configuration table."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from evalkit._utils.errors import ConfigError
from evalkit._utils.records import frozen
from evalkit._utils.validation import (
    format_short_repr,
    format_suggestion,
    parse_names,
    require_callable,
    require_count,
    require_type,
)
from evalkit.audit.subjects import iterate_leaves
from evalkit.config import BudgetOptions, RequestOptions, Strings, TrialOptions
from evalkit.core.ids import Dimension
from evalkit.harden.dimensions import parse_taxonomy
from evalkit.harden.generation.seeds import Seed
from evalkit.harden.generation.transformations import Transformation
from evalkit.harden.result import Hardening
from evalkit.harden.situations.generator import SituationGenerator
from evalkit.harden.verdict import MIN_PASS_RATE, MIN_POWER, require_threshold
from evalkit.models.conversion import ModelLike, to_model
from evalkit.runner.options import Observer, validate_options
from evalkit.storage.store import StorePath
from evalkit.suites.case import Member
from evalkit.suites.loading import load_model, load_object, load_suite, load_targets
from evalkit.suites.suite import Suite
from evalkit.targets.target import TargetLike
lazy from evalkit.datasets.files import load_rows
lazy from evalkit.grading.judge import Judge


class RoundOptions(RequestOptions, TrialOptions, total=False):
    """The options that are passed to each round's run. See `ek.RunOptions`."""

    judge: Judge | None
    store: StorePath | None
    secrets: str | Iterable[str] | None
    allow_skipped: bool | None
    observer: Observer | None


class HardenOptions(RoundOptions, BudgetOptions, total=False):
    """The keyword arguments of `harden`. `None` selects the default, except for `store`.

    `max_cost` and `max_tokens` apply to all rounds together: agents, judge and model.
    """

    weak: TargetLike | Iterable[TargetLike] | None
    """Reference agents whose failures also prove dimensions."""
    model: ModelLike | None
    """The model that gives advice and writes cases. By default no model is called."""
    dimensions: Iterable[Dimension] | None
    """A taxonomy in place of `DIMENSIONS`."""
    seeds: Iterable[Seed] | None
    """Labelled texts from which cases are drawn."""
    transformations: Iterable[Transformation] | None
    """Applied in addition to the built-in transformations."""
    write_tools: str | Iterable[str] | None
    """The tools that have side effects. By default, those seen to change an environment."""
    situations: Iterable[SituationGenerator] | None
    """Applied in addition to the built-in generators of situations."""
    forged: str | os.PathLike[str] | None
    """The file of forged cases: by default the one that the suite registers, or `forged.json`."""
    rounds: int | None
    """The maximum number of rounds of forging, 5 by default. With 0, power is only measured."""
    per_round: int | None
    """Cases from each source for each blind spot in a round, 3 by default."""
    min_power: float | None
    """The power that ends the loop and lifts HOLD, 80 by default."""
    min_pass_rate: float | None
    """The pass rate that APPROVED requires, from 0 to 100, and 85 by default."""
    seed: int | None
    tags: str | Iterable[str] | None
    """Only cases with any of these tags, and the cases forged from them."""
    exclude_tags: str | Iterable[str] | None
    on_round: Callable[[Hardening], object] | None
    """Called with the intermediate result after each round."""


@frozen
class LoopSettings:
    """The loop's own options, validated and with defaults applied."""

    taxonomy: tuple[Dimension, ...]
    seeds: tuple[Seed, ...]
    transformations: tuple[Transformation, ...]
    situations: tuple[SituationGenerator, ...]
    write_tools: tuple[str, ...]
    rounds: int = 5
    per_round: int = 3
    min_power: float = MIN_POWER
    min_pass_rate: float = MIN_PASS_RATE
    seed: int = 0


_NUMBER_VALIDATORS: dict[str, Callable[[str, Any], Any]] = {
    "rounds": lambda name, value: require_count(name, value, minimum=0),
    "per_round": require_count,
    "min_power": require_threshold,
    "min_pass_rate": require_threshold,
    "seed": lambda name, value: require_type(name, value, int),
}


def resolve_loop_settings(options: HardenOptions) -> LoopSettings:
    values: dict[str, Any] = {k: v for k, v in options.items() if v is not None}
    validate_options(
        {k: v for k, v in options.items() if k not in _NUMBER_VALIDATORS},
        HardenOptions.__optional_keys__,
    )
    if "model" in values:
        to_model("model", values["model"])
    if "on_round" in values:
        require_callable("on_round", values["on_round"])
    taxonomy = parse_taxonomy(options.get("dimensions"))
    return LoopSettings(
        taxonomy,
        _parse_dimension_items("seeds", values.get("seeds", ()), Seed, taxonomy),
        _parse_dimension_items(
            "transformations", values.get("transformations", ()), Transformation, taxonomy
        ),
        _parse_dimension_items(
            "situations", values.get("situations", ()), SituationGenerator, taxonomy
        ),
        parse_names("write_tools", values.get("write_tools", ())),
        **{
            name: validate(name, values[name])
            for name, validate in _NUMBER_VALIDATORS.items()
            if name in values
        },
    )


def _parse_dimension_items[T](
    argument: str, value: object, item_type: type[T], taxonomy: Sequence[Dimension]
) -> tuple[T, ...]:
    """Validate items that have a dimension, and give each that dimension's exact name."""
    items: Any = [value] if isinstance(value, item_type) else value
    if isinstance(items, str) or not isinstance(items, Iterable):
        raise ConfigError(
            f"{argument} must be a list of {item_type.__name__}, not {format_short_repr(value)}."
        )
    names = {_normalize_name(dimension.name): dimension.name for dimension in taxonomy}
    parsed_items = []
    for element in items:
        item: Any = require_type(f"Each of {argument}", element, item_type)
        if (name := names.get(_normalize_name(item.dimension))) is None:
            raise ConfigError(
                f"One of {argument} is for {item.dimension!r}, which is no dimension. "
                + format_suggestion(item.dimension, names.values())
            )
        if name != item.dimension and isinstance(item, Seed):
            item = item.model_copy(update={"dimension": name})
        elif name != item.dimension:
            item = attrs.evolve(item, dimension=name)
        parsed_items.append(item)
    return tuple(parsed_items)


def _normalize_name(name: str) -> str:
    """Normalize a dimension's name, so that `Policy-Conflict` equals `policy conflict`."""
    return " ".join(name.casefold().replace("-", " ").replace("_", " ").split())


class HardenTable(BudgetOptions, total=False):
    """The `harden` table. `target` overrides the top-level key, which may name several."""

    target: Strings
    weak: Strings
    model: str
    dimensions: str
    seeds: Strings
    transformations: Strings
    situations: Strings
    write_tools: Strings
    forged: str
    rounds: int
    per_round: int
    min_power: float
    min_pass_rate: float
    seed: int


def load_nested_suites(specs: Iterable[str]) -> Suite:
    """Load suites like `load_suite`, but keep each intact with its file of forged cases."""
    first, *others = suites = [load_suite([spec]) for spec in dict.fromkeys(specs)]
    if not others:
        return first
    members: list[Member] = []
    included: set[Member] = set()
    for suite in sorted(suites, key=len, reverse=True):
        leaves = list(iterate_leaves(suite))
        members += (
            [suite] if included.isdisjoint(leaves) else [p for p in leaves if p not in included]
        )
        included.update(leaves)
    return Suite("+".join(suite.name for suite in suites), members)


def load_named_options(values: Mapping[str, Any]) -> dict[str, Any]:
    """Load the options whose values are specs, such as `module:attribute` or a file."""
    loaders = {
        "weak": load_targets,
        "model": load_model,
        "dimensions": lambda spec: load_object(spec, "dimensions"),
        "seeds": lambda specs: [seed for spec in specs for seed in _load_seeds(spec)],
        "transformations": lambda specs: [
            item for spec in specs for item in _load_items(spec, "transformations")
        ],
        "situations": lambda specs: [
            item for spec in specs for item in _load_items(spec, "situations")
        ],
        "write_tools": lambda values: [name.strip() for text in values for name in text.split(",")],
    }
    return {name: load(values[name]) for name, load in loaders.items() if values.get(name)}  # type: ignore[operator]


def _load_seeds(spec: str) -> Iterable[object]:
    is_file = ":" not in spec or Path(spec).is_file()
    return load_rows(spec, Seed) if is_file else _load_items(spec, "seeds")


def _load_items(spec: str, role: str) -> Iterable[object]:
    value = load_object(spec, role)
    if callable(value):
        raise ConfigError(f"{spec} is {format_short_repr(value)}. Name a list of {role}.")
    return value if isinstance(value, Iterable) and not isinstance(value, Seed) else [value]
