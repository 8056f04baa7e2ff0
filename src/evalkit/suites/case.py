"""A case: a description, an episode and a grader."""

# attrs would evaluate the annotations, which imports the environments package.
from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import attrs

from evalkit._utils.errors import ConfigError
from evalkit._utils.json_value import to_json_value
from evalkit._utils.records import frozen
from evalkit._utils.validation import format_suggestion, parse_names, require_positive, require_type
from evalkit.core.attachments import Attachment
from evalkit.core.evidence import Evidence, ManyResponses, OneResponse, Output, TwoResponses
from evalkit.core.ids import (
    CaseId,
    Description,
    Dimension,
    GraderId,
    Origin,
    find_caller_origin,
    find_calling_module_file,
)
from evalkit.core.tool_calls import ADDED_FIELD
from evalkit.episodes.episode import Episode, direct_episode
from evalkit.fingerprints.digest import Fingerprint, compute_fingerprint
from evalkit.grading.check import Check
from evalkit.grading.grader import Example, Grader, Impostor, one_response_grader
lazy from evalkit.environments.environment import Environment, validate_environment
lazy from evalkit.environments.faults import ToolFault

type Dimensions = str | Dimension | Iterable[str | Dimension]

_EMPTY: frozenset[str] = frozenset()
_last_valid_world: list[object] = [None]  # The rows of a table often share one large world.
_GRADER_BUILDER_NAMES = {
    OneResponse: "one_response_grader",
    TwoResponses: "two_response_grader",
    ManyResponses: "many_response_grader",
    Output: "output_grader",
}


class Member:
    """The base class of what a suite can contain: a case, a case table or another suite."""

    __slots__ = ()

    @property
    def cases(self) -> tuple[Case[Any], ...]:
        """Every case in this member, in order."""
        raise NotImplementedError


def _parse_tags(value: str | Iterable[str]) -> frozenset[str]:
    return _EMPTY if value == () else frozenset(parse_names("tags", value))


def _parse_needs(value: str | Iterable[str]) -> tuple[str, ...]:
    return () if value == () else parse_names("needs", value)


def _parse_faults(value: ToolFault | Iterable[ToolFault]) -> tuple[ToolFault, ...]:
    return tuple(value) if isinstance(value, (tuple, Iterable)) else (value,)


def _parse_dimensions(value: Dimensions) -> frozenset[str]:
    if value == ():
        return _EMPTY
    items = [value] if isinstance(value, (str, Dimension)) else value
    names = [item.name if isinstance(item, Dimension) else item for item in items]
    return frozenset(parse_names("dimensions", names))


def _validate_argument_names(checks: Iterable[Check[Any]], environment: Environment) -> None:
    """No call can match a misspelt argument, so a check that forbids it would always pass."""
    for check in checks:
        _validate_argument_names(check.parts, environment)
        arguments = check.params.get("arguments") if check.tools else None
        if not arguments or (parameters := environment.list_parameters(check.tools)) is None:
            continue
        for name in arguments:
            if name not in parameters:
                raise ConfigError(
                    f"{check.origin}: {check.name} names the argument {name!r}, which "
                    f"{' or '.join(check.tools)} does not have in environment "
                    f"{environment.name!r}. {format_suggestion(name, parameters)}"
                )


@frozen(eq=False, repr=False)
class Case[E: Evidence = Evidence](Member):
    """One test of an agent.

    Attributes:
        id: The case's name and version.
        description: The scenario and its expected behaviour. The grader must have the same one.
        episode: The input that the agent receives.
        grader: The checks that are applied to the episode's evidence.
        tags: Labels by which cases are selected.
        world: JSON data for the target's factory. It is part of the episode's fingerprint.
        environment: The tools that evalkit observes, and their state. It also takes the world.
        faults: The faults to inject into calls of the environment's tools.
        timeout: The timeout of one trial, in seconds.
        needs: Environment variables. The case is skipped unless each one is set.
        opt_in: Whether the case runs only when it is named exactly or `allow_opt_in` is set.
        dimensions: The dimensions of difficulty that the input has.
        parent: The name of the case of which this is a harder variant.
        origin: The file and line that created the case.
        module_file: The file of the module that was being imported at that time.

    Raises:
        ConfigError: An argument has the wrong type, or the grader does not match the episode.
    """

    id: CaseId
    description: Description
    episode: Episode[E]
    grader: Grader[E]
    tags: frozenset[str] = attrs.field(default=(), converter=_parse_tags, kw_only=True)
    world: object = attrs.field(default=None, kw_only=True)
    environment: Environment | None = attrs.field(default=None, kw_only=True, metadata=ADDED_FIELD)
    faults: tuple[ToolFault, ...] = attrs.field(
        default=(), converter=_parse_faults, kw_only=True, metadata=ADDED_FIELD
    )
    timeout: float | None = attrs.field(default=None, kw_only=True)
    needs: tuple[str, ...] = attrs.field(default=(), converter=_parse_needs, kw_only=True)
    opt_in: bool = attrs.field(default=False, kw_only=True)
    dimensions: frozenset[str] = attrs.field(default=(), converter=_parse_dimensions, kw_only=True)
    parent: str | None = attrs.field(default=None, kw_only=True)
    origin: Origin = attrs.field(factory=find_caller_origin, kw_only=True)
    # Differs from the origin's file where a shared helper creates the case.
    module_file: str | None = attrs.field(factory=find_calling_module_file, kw_only=True)

    def __attrs_post_init__(self) -> None:
        require_type("A case's id", self.id, CaseId, "Write ek.CaseId(name, version=1).")
        require_type("A case's description", self.description, Description)
        require_type("A case's episode", self.episode, Episode, "Try ek.direct_episode(prompt).")
        require_type("A case's grader", self.grader, Grader)
        require_type("opt_in", self.opt_in, bool)
        if self.timeout is not None:
            require_positive("timeout", self.timeout)
        if self.world is not None and self.world is not _last_valid_world[0]:
            to_json_value(self.world)  # Rejects a world that contains itself.
            _last_valid_world[0] = self.world
        if self.environment is not None or self.faults:
            validate_environment(self.environment, self.faults)
        if self.environment is not None:
            _validate_argument_names(self.grader.checks, self.environment)
        self._validate_grader()

    @staticmethod
    def from_prompt(
        name: str,
        prompt: str,
        *checks: Check[OneResponse],
        version: int = 1,
        examples: Iterable[Example] = (),
        tags: str | Iterable[str] = (),
        accepts: Iterable[Impostor] = (),
        world: object = None,
        environment: Environment | None = None,
        faults: ToolFault | Iterable[ToolFault] = (),
        attachments: Iterable[Attachment] = (),
    ) -> Case[OneResponse]:
        """Create a case of one prompt and one reply, with a generated description.

        Args:
            name: The name of the case and of its grader.
            prompt: The message to the agent.
            *checks: The checks on its reply.
            version: The version of both. Increase it when the prompt or the checks change.
            examples: Replies with known grades, for `evalkit check` and `evalkit calibrate`.
            tags: Labels by which cases are selected.
            accepts: The impostors (trivial agents) whose answer is correct.
            world: JSON data for the factories of the target and of the environment.
            environment: The tools that evalkit observes, and their state.
            faults: The faults to inject into calls of the environment's tools.
            attachments: The files that are sent with the prompt.

        Returns:
            The case.

        Raises:
            ConfigError: An argument is invalid, or there is no check.
        """
        id = CaseId(name, version=version)
        if not checks:
            raise ConfigError(f"Case {id} has no checks. Pass one, such as ek.contains(text).")
        description = Description(
            name, name, "The agent is sent one prompt.", "Its reply passes the checks."
        )
        grader = one_response_grader(
            GraderId(name, version=version),
            description,
            *checks,
            examples=examples,
            accepts=accepts,
        )
        return Case(
            id,
            description,
            direct_episode(prompt, attachments=attachments),
            grader,
            tags=tags,
            world=world,
            environment=environment,
            faults=faults,
        )

    def _validate_grader(self) -> None:
        episode, grader = self.episode, self.grader
        if grader.description is not self.description and grader.description != self.description:
            raise ConfigError(
                f"Case {self.id} is about {self.description.scenario} "
                f"({self.description.name!r}), but {grader.id} was written for "
                f"{grader.description.scenario} ({grader.description.name!r}). "
                "Give both the same description."
            )
        if episode.evidence_type is not grader.evidence_type:
            raise ConfigError(
                f"Case {self.id} has a {episode.kind} episode, which needs "
                f"ek.{_GRADER_BUILDER_NAMES[episode.evidence_type]}, but {grader.id} was made by "
                f"ek.{_GRADER_BUILDER_NAMES[grader.evidence_type]}."
            )
        if episode.output is not grader.output:
            raise ConfigError(
                f"The episode of case {self.id} gives {episode.output}, but {grader.id} grades "
                f"{grader.output}. Give both the same output model."
            )

    def __repr__(self) -> str:
        return f"<Case {self.id}>"

    @property
    def cases(self) -> tuple[Case[Any], ...]:
        """A tuple that contains only this case."""
        return (self,)

    def fingerprint(self) -> Fingerprint:
        """Return a digest of the current episode, world, environment and faults."""
        if self.environment is not None:
            parts = (self.episode, self.world, self.environment, self.faults)
            return compute_fingerprint(parts, self.world)
        return compute_fingerprint(
            self.episode if self.world is None else (self.episode, self.world), self.world
        )
