"""The HTML report of a hardening result."""

from collections import defaultdict
from collections.abc import Sequence
from importlib.resources import files

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup

from evalkit._utils.text import escape_unprintable, truncate_text
from evalkit.harden.case_summaries import CaseSummary
from evalkit.harden.result import Hardening
from evalkit.harden.verdict import format_score
from evalkit.reports.blocks import BulletList
from evalkit.viewer.page import read_static_file

_MAX_TEXT_LENGTH = 5_000


def render_page(result: Hardening, notes: Sequence[str], lists: Sequence[BulletList]) -> str:
    """Render a complete page that has no script and loads no other resource."""
    added_by_dimension: defaultdict[str, list[CaseSummary]] = defaultdict(list)
    for case in result.cases:
        if case.is_added:
            added_by_dimension[case.dimensions[0]].append(case)
    environment = Environment(
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_sanitize_value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["score"] = format_score
    template = files("evalkit.harden").joinpath("page.html.jinja").read_text(encoding="utf-8")
    return environment.from_string(template).render(
        result=result,
        notes=notes,
        lists=lists,
        problems=[case for case in result.cases if case.is_problem],
        added_by_dimension=added_by_dimension,
        style=Markup(read_static_file("base.css")),
    )


def _sanitize_value(value: object) -> object:
    if isinstance(value, Markup) or not isinstance(value, str):
        return value
    return "\n".join(map(escape_unprintable, truncate_text(value, _MAX_TEXT_LENGTH).split("\n")))
