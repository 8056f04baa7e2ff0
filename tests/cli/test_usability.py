"""Help texts, suggestions and the debug log."""

import pytest

from helpers.cases import write_files

EVALS = """
    import logging, os
    import evalkit as ek
    from helpers.cases import ABOUT, make_grader

    table = ek.CaseTable(
        ek.CaseId("geo", version=1),
        ABOUT,
        ["France", "Peru"],
        key=str,
        episode=ek.direct_episode,
        grader=lambda row: make_grader(ek.contains(row)),
    )
    suite = ek.Suite("s", [table])

    async def target(turn):
        logging.getLogger("evalkit.test").debug("key %s \\x1b[2J", os.environ.get("SHOP_API_KEY"))
        return turn.text
"""


@pytest.mark.parametrize("command", ["run", "show", "merge", "compare", "new"])
def test_help_shows_no_python_type(cli, command):
    exit_code, output = cli(command, "--help")
    assert (exit_code, "Positional arguments:" in output, "<" in output) == (0, True, False)


@pytest.mark.parametrize("command", ["show", "run"])
def test_a_row_key_suggests_its_case(cli, command):
    write_files(".", {"evals.py": EVALS})
    cli("run")
    exit_code, output = cli(command, "france")
    assert (exit_code, "Did you mean 'geo[France]'?" in output) == (2, True)
    assert "no run" not in output


@pytest.mark.parametrize("arguments", [("run", "--verbose"), ("-v", "run")])
def test_verbose_writes_a_redacted_debug_log(cli, monkeypatch, arguments):
    monkeypatch.setenv("SHOP_API_KEY", "sk-0123456789abcdef")
    write_files(".", {"evals.py": EVALS})
    assert "evalkit.test: key [redacted] \\x1b[2J" in cli(*arguments)[1]
    assert "evalkit.test" not in cli("run")[1]
