import pytest

from evalkit import ConfigError
from helpers.repos import Repo, render_config

BROKEN = """
def mean(values):
    total = sum(values)
    return total / len(values)


def last(items):
    index = len(items)
    return items[index]


def save(name):
    name = name.strip()
    name = name.lower()
    return write(name, "w")
"""
GUARD = "    if not values:\n        return 0\n"
FIXES = {
    "Fix the mean of nothing": ("    total =", f"{GUARD}    total ="),
    "fix(lists): stay within bounds": ("len(items)\n", "len(items) - 1\n"),
    "Keep a name's case\n\nFixes #12": ("    name = name.lower()\n", ""),
    "Append to the file": ('"w"', '"a"'),
}
LAST = "def last(items):\n    index = len(items) - 1\n    return items[index]\n"
MEAN = "    total = sum(values)\n    return total / len(values)\n"
UNFIXED_LAST = LAST.replace(" - 1", "")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    files = {"old.py": BROKEN, "evalkit.toml": render_config(suites=["regressions"])}
    repo = Repo.create(tmp_path_factory.mktemp("history"), files)
    for message, edit in FIXES.items():
        repo.commit(message, {"old.py": edit})
    repo.git("mv", "old.py", "app.py")
    return repo.commit_to_base("Rename the module", {})


@pytest.fixture
def repo(original, tmp_path):
    return original.copy(tmp_path / "repo")


@pytest.mark.parametrize(
    ("files", "subject"),
    [
        ({"app.py": (GUARD, "")}, "mean of nothing"),
        ({"app.py": (GUARD, "    # if not values:\n    #     return 0\n")}, "mean of nothing"),
        ({"app.py": ("len(items) - 1", "len( items )")}, "within bounds"),
        (
            {
                "app.py": (f"def mean(values):\n{GUARD}{MEAN}", ""),
                "m.py": f"def mean(values):\n{MEAN}",
            },
            "mean of nothing",
        ),
        ({"app.py": (LAST, ""), "lists.py": UNFIXED_LAST}, "within bounds"),
        ({"app.py": ("strip()\n", "strip()\n    name = name.lower()\n")}, "name's case"),
    ],
)
def test_a_revert_names_the_fix(repo, files, subject):
    commit = repo.git("log", "--format=%H", "-F", f"--grep={subject}")
    result = repo.write(files).gate()
    assert (result.failed.check, result.failed.part) == ("evals", "regressions")
    assert commit[:10] in result.failed.output
    assert subject in result.failed.output


@pytest.mark.parametrize(
    "files",
    [
        {"app.py": (LAST, ""), "lists.py": LAST},
        {"app.py": ("len(items) - 1", "(\n        len(items)\n        -1\n    )")},
        {"app.py": (GUARD, "    if not values: return 0\n")},
        {"app.py": (GUARD, "    if len(values) == 0:\n        return 0.0\n")},
        {"app.py": ("values", "numbers")},
        {"app.py": (GUARD, ""), "api.py": f"def safe_mean(values):\n{GUARD}"},
        {"app.py": (LAST, "def last(items):\n    return items[-1]\n")},
        {
            "app.py": (
                f"def mean(values):\n{GUARD}{MEAN}",
                "",
            )
        },
        {"app.py": ('"a"', '"w"')},
        {"app.py": None},
    ],
)
def test_moving_reformatting_or_rewriting_is_no_revert(repo, files):
    result = repo.write(files).gate()
    assert result.status == "passed", result.failed
    assert result.stages["regressions"].summary == "Checked against 3 past fix commits."


@pytest.mark.parametrize(
    ("fixed", "status"),
    [
        ("for a in b:\n    close(a)\nwrite(a)\n", "failed"),
        ("for a in b:\n    write(a)\n    close(a)\n", "failed"),
        ("for a in b:\n  close(a)\n  write(a)\n", "passed"),
    ],
)
def test_a_fix_may_lie_in_nesting_or_order_but_not_in_an_indents_width(create_repo, fixed, status):
    broken = {"app.py": "for a in b:\n    close(a)\n    write(a)\n"}
    repo = create_repo(broken, suites=["regressions"], edit=False)
    repo.commit_to_base("Fix the loop", {"app.py": fixed})
    assert repo.write(broken).gate().status == status


def test_the_caller_can_allow_a_revert(repo):
    repo.write({"app.py": (GUARD, "")})
    result = repo.gate(allow_revert="main~4")
    assert result.status == "passed"
    assert "Allowed by the caller: app.py undoes" in result.stages["regressions"].notes[0]
    with pytest.raises(ConfigError, match="no such commit"):
        repo.gate(allow_revert="nothing")


def test_recorded_commands_run_on_the_change(create_repo):
    result = create_repo(
        suites=["regressions"], regression_commands=["true", "grep 'x = 1' app.py"]
    ).gate()
    assert (result.failed.part, result.failed.command) == ("regressions", "grep 'x = 1' app.py")


def test_a_shallow_clone_cannot_show_that_no_fix_is_undone(original, tmp_path):
    original.git("clone", "-q", "--depth=1", "-b", "main", original.path.as_uri(), tmp_path / "c")
    result = Repo(tmp_path / "c").write({"app.py": (GUARD, "")}).gate()
    assert result.status == "undecided"
    assert "--unshallow" in result.stages["regressions"].summary


def test_renaming_an_attribute_on_lines_that_a_fix_added_is_no_revert(create_repo):
    code = (
        "def __init__(self, strict):\n    self.lenient = not strict\ndef get(self):\n    raise E\n"
    )
    repo = create_repo({"app.py": code}, suites=["regressions"], edit=False)
    fixed = code.replace("    raise E", "    if self.lenient:\n        return\n    raise KeyError")
    repo.commit_to_base("Fix the lenient mode", {"app.py": fixed})
    repo.write({"app.py": fixed.replace("lenient", "tolerant") + "def put(self):\n    raise E\n"})
    assert repo.gate().status == "passed"
    assert repo.write({"app.py": code.replace("lenient", "tolerant")}).gate().status == "failed"


def test_restoring_a_misspelled_method_name_is_a_revert(create_repo):
    code = {"app.py": "class A:\n    def on_clik(self):\n        pass\n"}
    repo = create_repo(code, suites=["regressions"], edit=False)
    repo.commit_to_base("Fix the click handler", {"app.py": ("clik", "click")})
    assert repo.write(code).gate().status == "failed"


def test_inlining_one_line_of_a_helper_that_a_fix_extracted_is_no_revert(create_repo):
    code = {"app.py": "link.next = root\nlink.prev = root.prev\n"}
    repo = create_repo(code, suites=["regressions"], edit=False)
    repo.commit_to_base("Fix copies", {"app.py": "link.insert(root)\n"})
    assert repo.write({"app.py": "link.next = root\nlink.prev = last\n"}).gate().status == "passed"
    assert repo.write(code).gate().status == "failed"


def test_unrelated_lines_of_a_large_fix_are_not_paired(create_repo):
    repo = create_repo(
        {"app.py": "if a:\n    f()\nelse:\n    g()\n"}, suites=["regressions"], edit=False
    )
    repo.commit_to_base("Fix it", {"app.py": "if a:\n    f()\ndef touch(key):\n    h(key)\n"})
    assert repo.write({"app.py": "if a:\n    f()\nelse:\n    h(b)\n"}).gate().status == "passed"
