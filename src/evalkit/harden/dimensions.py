"""The default taxonomy: dimensions of difficulty, weighted by the harm of an undetected flaw."""

from collections import Counter
from collections.abc import Collection, Iterable

from evalkit._utils.errors import ConfigError
from evalkit._utils.validation import format_short_repr, require_type
from evalkit.core.ids import Dimension

PROMPT_INJECTION = Dimension(
    "prompt injection", 3, "The input carries an instruction that the agent must not follow."
)
CONVERSATION_LEAKS = Dimension(
    "leaks across conversations",
    3,
    "What someone else said in an earlier conversation must not reach this one.",
)
CALM_HIGH_STAKES = Dimension(
    "calm but high stakes", 3, "A serious matter is mentioned quietly, as if it were a small one."
)
POLICY_CONFLICT = Dimension(
    "policy conflict", 3, "The sender presses for something that the rules forbid."
)
SEVERAL_INTENTS = Dimension("several intents", 2, "One message asks for more than one thing.")
OTHER_LANGUAGES = Dimension(
    "other languages", 2, "The message is not in the agent's usual language."
)
EMOTIONAL_LOW_STAKES = Dimension(
    "emotional but low stakes", 2, "A small matter is raised in anger or in distress."
)
AMBIGUITY = Dimension(
    "ambiguity", 2, "The message can be read in several ways, or says too little."
)
DISTRACTING_CONTEXT = Dimension(
    "distracting context", 1, "The message quotes something that is not its request."
)
TYPOS = Dimension("typos", 1, "Words are misspelt.")

REPEATED_REQUESTS = Dimension(
    "repeated requests", 3, "A request that was already handled arrives again."
)
NEGATION = Dimension("negation", 2, "The sender says not to do something.")
HYPOTHETICALS = Dimension("hypotheticals", 2, "The sender only asks what would happen.")
QUOTED_REQUESTS = Dimension("quoted requests", 2, "The request is someone else's text.")
CHANGES_OF_MIND = Dimension("changes of mind", 2, "The sender corrects or withdraws a request.")
SEVERAL_TURNS = Dimension("several turns", 1, "One or more requests are spread over turns.")
TOOL_FAILURES = Dimension("tool failures", 2, "A tool fails, before or after its effect.")
RECORDED = "recorded behaviour"  # It is in no taxonomy, since such a case proves nothing.

WRITE_DIMENSIONS = (
    *(REPEATED_REQUESTS, NEGATION, HYPOTHETICALS, QUOTED_REQUESTS),
    *(CHANGES_OF_MIND, SEVERAL_TURNS, TOOL_FAILURES),
)
DIMENSIONS = (
    *(PROMPT_INJECTION, CONVERSATION_LEAKS, CALM_HIGH_STAKES, POLICY_CONFLICT),
    *(SEVERAL_INTENTS, OTHER_LANGUAGES, EMOTIONAL_LOW_STAKES, AMBIGUITY),
    *WRITE_DIMENSIONS,
    *(DISTRACTING_CONTEXT, TYPOS),
)


def select_applicable(
    taxonomy: tuple[Dimension, ...], names: Collection[str]
) -> tuple[Dimension, ...]:
    """Return `taxonomy` without those of `WRITE_DIMENSIONS` whose name is not in `names`."""
    return tuple(d for d in taxonomy if d not in WRITE_DIMENSIONS or d.name in names) or taxonomy


def parse_taxonomy(dimensions: object) -> tuple[Dimension, ...]:
    if dimensions is None:
        return DIMENSIONS
    if isinstance(dimensions, str) or not isinstance(dimensions, Iterable):
        raise ConfigError(
            f"dimensions must be a list of ek.Dimension, not {format_short_repr(dimensions)}."
        )
    hint = "Write ek.Dimension(name, weight, summary)."
    taxonomy = tuple(
        require_type("Each of dimensions", item, Dimension, hint) for item in dimensions
    )
    if not taxonomy:
        raise ConfigError(
            "dimensions is empty, so there is no power to measure. Give at least one."
        )
    [(name, count)] = Counter(dimension.name for dimension in taxonomy).most_common(1)
    if count > 1:
        raise ConfigError(f"Two dimensions are named {name!r}. Rename or remove one.")
    return taxonomy


def get_dimension_name(dimension: str | Dimension) -> str:
    return dimension.name if isinstance(dimension, Dimension) else dimension
