"""Small real git repositories, and models that answer as a judge."""

import json
import re
import shutil
import subprocess
import textwrap
from pathlib import Path

from evalkit.gate import run_gate
from helpers.cases import write_files

# Other installed plugins would triple the cost of each start, and importing pdb adds a third.
PYTEST = (
    "python -m pytest -q --assert=plain --tb=line -p no:cacheprovider -p no:unraisableexception "
    "--disable-plugin-autoload -p evalkit_gate -p no:debugging -p pytest_without_pdb"
)


def render_config(**keys):
    """An evalkit.toml with everything off but `keys`. `None` leaves a key unset."""
    defaults = dict.fromkeys(("build", "lint", "types", "tests", "review"), False)
    table = {**defaults, "suites": [], **keys}
    lines = [f"{key} = {json.dumps(value)}" for key, value in table.items() if value is not None]
    return "\n".join(["[gate]", *lines, ""])


class Repo:
    """`main` holds the base, and the work goes on the branch `work`."""

    def __init__(self, path):
        self.path = Path(path)

    @classmethod
    def create(cls, path, files):
        repo = cls(path)
        repo.path.mkdir(parents=True, exist_ok=True)
        repo.git("init", "-q", "--template=", "-b", "work")
        repo.commit_to_base("Start", files)
        return repo

    def copy(self, path):
        return Repo(shutil.copytree(self.path, path, symlinks=True))

    def git(self, *args):
        identity = ("-c", "user.name=Test", "-c", "user.email=test@example.invalid")
        command = ["git", *identity, "-c", "maintenance.auto=false", *args]
        process = subprocess.run(command, cwd=self.path, check=True, capture_output=True, text=True)
        return process.stdout.strip()

    def write(self, files):
        """`None` deletes a file, and a pair `(old, new)` replaces text in it."""
        for name, content in files.items():
            path = self.path / name
            if content is None:
                path.unlink()
            elif isinstance(content, tuple):
                assert content[0] in path.read_text()
                path.write_text(path.read_text().replace(*content))
            else:
                write_files(self.path, {name: textwrap.dedent(content).lstrip("\n")})
        return self

    def commit(self, message, files=None):
        self.write(files or {})
        self.git("add", "-A")
        self.git("commit", "-qm", message)
        return self

    def commit_to_base(self, message, files):
        self.commit(message, files).git("branch", "-f", "main")
        return self

    def gate(self, **options):
        return run_gate(**{"base": "main", "task": "Do the task.", "repo": self.path, **options})

    def run_attempts(self, changes, **options):
        """Run the gate on each change in turn, as an agent's tries, which share the base."""
        pending, saved = list(changes), {}

        def apply_next_attempt(_failure=None):
            for path, content in saved.items():
                path.unlink(missing_ok=True) if content is None else path.write_bytes(content)
            files = pending.pop(0)
            saved.clear()
            for path in (self.path / name for name in files):
                saved[path] = path.read_bytes() if path.exists() else None
            self.write(files)

        apply_next_attempt()
        return self.gate(revise=apply_next_attempt, tries=len(changes), **options)


def get_statuses(result):
    return {stage.name: stage.status.value for stage in result.tries[-1].stages}


def create_reviewer(outcome, reason, requests=None):
    """A model that gives this verdict on whatever it is asked."""

    async def model(request):
        if requests is not None:
            requests.append(request.text)
        name = re.findall(r'{"name": "(.*?)", "criterion"', request.text)[0]
        verdict = {"name": name, "reason": reason, "cites": [1], "outcome": outcome}
        return json.dumps({"criteria": [verdict]})

    return model
