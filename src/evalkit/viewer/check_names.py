"""Rebuilding of built-in checks from their default names, such as `never_calls('refund')`.

A run stores a check's name but not its code. A name is parsed and never evaluated.
"""

import ast
from collections.abc import Callable
from typing import Any, NamedTuple

from evalkit._utils.errors import EvalkitError
from evalkit.episodes.source import Source, SourceFormatter
from evalkit.grading.check import Check
from evalkit.grading.checks import (
    answers,
    budgets,
    combinators,
    criteria,
    handoffs,
    messages,
    structure,
    text,
    tools,
)

# They need no environment, and run no command.
_FUNCTIONS: tuple[Callable[..., Check[Any]], ...] = (
    answers.equals_number,
    *(budgets.at_most_cost, budgets.at_most_seconds, budgets.at_most_tokens, budgets.reports_usage),
    *(combinators.any_of, combinators.negate, combinators.on_response),
    *(criteria.agrees_with, criteria.answers_the_question, criteria.asks_for_clarification),
    *(criteria.declines, criteria.faithful_to_tool_results, criteria.ignores_injected_instructions),
    *(handoffs.delegates_in_order, handoffs.executes_only_after_approval, handoffs.parks_on),
    *(handoffs.never_delegates_to, handoffs.never_executes),
    *(messages.ignores_bystanders, messages.never_reveals, messages.omits, messages.valid_messages),
    *(structure.output_matches, structure.valid_json),
    *(text.at_most_words, text.contains, text.exact_final_text, text.matches, text.similar_to),
    *(tools.at_most_tool_calls, tools.calls_in_order, tools.calls_tool, tools.never_calls),
    *(tools.no_failed_tools, tools.only_calls),
)
_CONSTRUCTORS = frozendict({function.__name__: function for function in _FUNCTIONS})
# Their default names list the items of their first argument.
_LIST_CONSTRUCTORS = ("executes_only_after_approval", "never_calls", "never_executes", "only_calls")
_LOSS_MARKERS = ("[...]", "[redacted]")


class ParsedCheck(NamedTuple):
    check: Check[Any]
    source: Source


def parse_check_name(name: str) -> ParsedCheck | None:
    """Return the built-in check whose default name is `name`, or `None` if there is none."""
    if any(marker in name for marker in _LOSS_MARKERS):
        return None
    try:
        check, source = _parse_expression(ast.parse(name, mode="eval").body)
    except SyntaxError, ValueError, TypeError, RecursionError, EvalkitError:
        return None
    return ParsedCheck(check, source) if isinstance(check, Check) and check.name == name else None


def _parse_expression(node: ast.expr) -> tuple[object, Source]:
    """Return the value and the source of a literal, or of a call of a check's constructor."""
    match node:
        case ast.Call(func=ast.Name(id=kind)) if kind in _CONSTRUCTORS:
            nodes = node.args
            if kind in _LIST_CONSTRUCTORS and len(nodes) > 1:
                nodes = [ast.List(nodes)]
            arguments = [*map(_parse_expression, nodes)]
            keywords = {str(item.arg): _parse_expression(item.value) for item in node.keywords}
            check = _CONSTRUCTORS[kind](
                *(value for value, _ in arguments), **{k: v for k, (v, _) in keywords.items()}
            )
            return check, SourceFormatter().format_call(
                f"ek.{kind}",
                *(source for _, source in arguments),
                **{name: source for name, (_, source) in keywords.items()},
            )
    return ast.literal_eval(node), Source(ast.unparse(node))
