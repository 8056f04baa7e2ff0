"""Execution of the user's Python objects in worker processes, each within one workspace.

Models, cases and graders load in the base's workspace, and the agent in the change's. No code of
the change shares a process with the gate or with a grader, and it can only send back JSON.
"""

import json
import pickle
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from evalkit._utils.errors import ModelError
from evalkit._utils.process import CommandResult, run_command
from evalkit._utils.records import frozen
from evalkit._utils.text import truncate_text
from evalkit.core.replies import Reply
from evalkit.gate.workspace import Workspace
from evalkit.models.invoke import DescribedModel
from evalkit.models.providers import PROVIDERS
from evalkit.models.request import Model, ModelRequest
from evalkit.storage.codec import decode_record
lazy from evalkit.gate.context import Session
lazy from evalkit.models.chat import parse_model

# Garbage collections of the imported modules would take a third of a short job's time.
_BOOTSTRAP = (
    "import gc, sys; gc.disable(); sys.path.insert(0, sys.argv[1]); "
    "import evalkit.gate.worker as worker; del sys.path[0]; gc.freeze(); gc.enable(); "
    "worker.main(*sys.argv[2:])"
)


@frozen
class Job:
    """The task of a worker, and the workspace from which it imports."""

    kind: Literal["model", "suite", "agent"]
    workspace: Workspace
    arguments: Mapping[str, Any]

    def prepare(self, job_file: Path, destination: str) -> tuple[list[str], dict[str, str]]:
        """Write the job to `job_file`, and return the worker's command and environment."""
        job_file.write_bytes(pickle.dumps(self))
        # With `-P` and no PYTHONPATH, the workspace is not importable until evalkit has loaded.
        env = {name: value for name, value in self.workspace.env.items() if name != "PYTHONPATH"}
        arguments = [str(Path(__file__).parents[2]), str(job_file), destination]
        return [sys.executable, "-P", "-c", _BOOTSTRAP, *arguments], env

    def run(self, timeout: float) -> tuple[Any, CommandResult]:
        """Return the worker's JSON response, or `None` if it failed, and its process's result."""
        with tempfile.TemporaryDirectory() as directory:
            response_file = Path(directory, "response")
            command, env = self.prepare(Path(directory, "job"), str(response_file))
            result = run_command(
                command, directory=self.workspace.directory, env=env, timeout=timeout
            )
            has_response = result.ok and response_file.exists()
            return json.loads(response_file.read_bytes()) if has_response else None, result


def resolve_model(spec: str, session: Session) -> Model:
    """Return the model named `PROVIDER:NAME`, or `module:attribute` in the base's code."""
    if ":" not in spec or spec.partition(":")[0].strip() in PROVIDERS:
        return parse_model(spec)
    return SubprocessModel(spec, session.base_workspace, session.settings.timeout)


@frozen
class SubprocessModel(DescribedModel):
    """A proxy for the model that `name`, a `module:attribute`, refers to in `workspace`."""

    name: str
    workspace: Workspace
    timeout: float

    def get_settings(self) -> dict[str, Any]:
        return {}

    async def __call__(self, request: ModelRequest) -> Reply:
        reply, _ = await self.answer(request)
        return reply

    async def answer(self, request: ModelRequest) -> tuple[Reply, Any]:
        job = Job("model", self.workspace, {"model": self.name, "request": request})
        # Blocking is harmless: nothing else runs on this event loop.
        response, result = job.run(self.timeout)
        if response is None:
            output = truncate_text(result.output.strip(), 1_000)
            raise ModelError(f"The base's model {self.name} failed. {result.summary} {output}")
        return decode_record(Reply, response, strict=False), None
