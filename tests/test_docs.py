"""Every example in the README and the docs runs, and prints what the page says it does.

A page has one empty folder and one namespace, and its blocks run in order:

- `python` is executed, and a `text` block straight after it is its output;
- a block with `title="path"` is written to that file;
- in `console`, each `$ command` runs, and must exit 0 unless it ends in `# exits N`.

In expected output, `...` matches anything and spacing does not count.
"""

import os
import re
import shlex
import subprocess
import sys
import types
from pathlib import Path

import pytest

from helpers.cases import ROOT, write_files

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(`{3,})(\w*)([^\n]*)\n(.*?)^\1$\s*", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"\]\((?!https?:|#)([^)#]+)")
ANCHOR_LINK = re.compile(r"\]\((?!https?:)([^)#]*)#([^)]+)\)")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def assert_prints(expected, output):
    pattern = ".*".join(re.escape(" ".join(part.split())) for part in expected.split("..."))
    assert re.fullmatch(pattern, " ".join(output.split())), f"expected:\n{expected}\ngot:\n{output}"


def run_console(text, cli):
    for command, expected in re.findall(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", text, re.M):
        words = shlex.split(command.replace("\\\n", " "), comments=True)
        if words[0] == "evalkit" and not re.search(r"[|><&;$*]", command):
            code, output = cli(*words[1:])
        else:
            done = subprocess.run(command, shell=True, capture_output=True, text=True, timeout=120)
            code, output = done.returncode, done.stdout + done.stderr
        exits = re.search(r"# exits (\d+)", command)
        assert code == (int(exits[1]) if exits else 0), f"{command}\n{output}"
        if expected.strip():
            assert_prints(expected, output)


@pytest.fixture
def namespace(monkeypatch, tmp_path):
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    return vars(module)


@each_page
def test_examples_run_as_shown(page, cli, capsys, namespace, tmp_path, forget_user_modules):
    output, output_at = "", None
    for block in BLOCK.finditer(page.read_text(encoding="utf-8")):
        _, language, attributes, text = block.groups()
        if title := re.search(r'title="(.+?)"', attributes):
            write_files(tmp_path, {title[1]: text})
            forget_user_modules()
        elif language == "python":
            source = tmp_path / f"block_{block.start()}.py"
            source.write_text(text, encoding="utf-8")
            exec(compile(text, str(source), "exec"), namespace)
            output, output_at = capsys.readouterr().out, block.end()
        elif language == "text" and block.start() == output_at:
            assert_prints(text, output)
        elif language == "console":
            run_console(text, cli)


@each_page
def test_links_lead_somewhere(page):
    links = LINK.findall(BLOCK.sub("", page.read_text(encoding="utf-8")))
    assert [link for link in links if not (page.parent / link).exists()] == []


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text(encoding="utf-8")), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_anchors_name_a_heading(page):
    links = ANCHOR_LINK.findall(BLOCK.sub("", page.read_text(encoding="utf-8")))
    targets = [(page.parent / path if path else page, anchor) for path, anchor in links]
    assert [target for target in targets if target[1] not in list_anchors(target[0])] == []


def test_the_readme_lists_every_page():
    linked = set(LINK.findall((ROOT / "README.md").read_text(encoding="utf-8")))
    assert {f"docs/{page.name}" for page in PAGES[2:]} - linked == set()
