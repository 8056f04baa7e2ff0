"""Assembly of the template, style sheets and scripts into one page."""

import base64
import hashlib
import json
from collections.abc import Iterator
from importlib.resources import files

import jinja2

from evalkit._utils.text import escape_unprintable

_STYLES = ("base", "frame", "statistics", "grid", "measures", "trial", "environment", "labels")
# They share one scope, in this order.
_SCRIPTS = (
    *("dom", "format", "route", "data", "search", "filters", "grid"),
    *("markdown", "attachments", "conversation", "environment", "labels", "regression-case"),
    *("trial", "drawer"),
    *(
        "statistics",
        "scores",
        "classes",
        "run-page",
        "trend",
        "runs-page",
        "compare-page",
        "label-page",
        "keys",
        "app",
    ),
)


def read_static_file(name: str) -> str:
    """Read a file of the `static` directory, such as `base.css`."""
    return (files(__package__) / "static" / name).read_text(encoding="utf-8")


def to_json(data: object) -> str:
    """Encode `data` as ASCII JSON that cannot close the script element that contains it."""
    return json.dumps(data, separators=(",", ":"), check_circular=False).replace("<", "\\u003c")


def render_page(
    initial_data: object, *, is_served: bool = False, **content: object
) -> Iterator[str]:
    """Render the page in chunks, with `initial_data` for its script and `content` for Jinja."""
    style = "".join(read_static_file(f"{name}.css") for name in _STYLES)
    script = "".join(['"use strict";\n', *(read_static_file(f"{name}.js") for name in _SCRIPTS)])
    connect_source = "self" if is_served else "none"
    policy = (
        f"default-src 'none'; script-src {_compute_csp_hash(script)}; "
        f"style-src {_compute_csp_hash(style)}; "
        f"img-src data:; media-src data:; connect-src '{connect_source}'; base-uri 'none'; "
        "form-action 'none'; require-trusted-types-for 'script'"
    )
    template: jinja2.Template = jinja2.Template(
        read_static_file("page.html"),
        autoescape=True,
        trim_blocks=True,
        finalize=_escape_template_value,
    )
    return template.generate(
        policy=policy, style=style, script=script, initial_json=to_json(initial_data), **content
    )


def _escape_template_value(value: object) -> object:
    return value if hasattr(value, "__html__") else escape_unprintable(str(value))


def _compute_csp_hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
