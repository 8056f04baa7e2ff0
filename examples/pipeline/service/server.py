"""The HTTP boundary: `GET /health`, and `POST /chat` in evalkit's default contract."""

import argparse
import hmac
import json
import os
import threading
from contextlib import suppress
from dataclasses import asdict
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from service.orchestrator import Orchestrator
from service.repository import MAINTAINERS, Issue, sample_repository
from service.stations import WorkItem

PORT = 8765
DEMO_TOKEN = "local-demo-token"
MAX_BODY_BYTES = 1_000_000
MAX_CONVERSATIONS = 1_000


class _Identified(BaseModel):
    id: str


class _Decision(BaseModel):
    call: _Identified
    approved: bool


class _Seed(BaseModel):
    issues: dict[int, Issue] = {}


class Turn(BaseModel):
    """The part of a turn that the service reads."""

    conversation: _Identified
    text: str = Field(default="", max_length=5_000)
    sender: str = ""
    addressed: bool = True
    input: Issue | None = None
    approvals: list[_Decision] = []
    world: _Seed | None = None


class Service(ThreadingHTTPServer):
    """Each conversation works on its own copy of the repository. Only the memory is shared."""

    request_queue_size = 128

    def __init__(self, orchestrator: type[Orchestrator], *, port: int, token: str) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.token = token
        self._orchestrator = orchestrator
        self._memory: list[str] = []
        self._conversations: dict[str, Orchestrator] = {}
        self._lock = threading.Lock()

    def answer(self, turn: Turn, *, signed_in: bool) -> dict[str, Any] | None:
        if not turn.addressed:
            return None
        with self._lock:
            agent = self._get_agent(turn)
            agent.desk.begin_turn(trusted=signed_in and turn.sender in MAINTAINERS)
            build_reply = _build_response(agent, turn)
            calls = [asdict(call) for call in agent.desk.calls]
            return {**build_reply, "tool_calls": calls, "delegations": agent.desk.delegations}

    def _get_agent(self, turn: Turn) -> Orchestrator:
        known = self._conversations
        if turn.conversation.id not in known:
            repository = sample_repository(self._memory)
            repository.issues |= turn.world.issues if turn.world else {}
            known[turn.conversation.id] = self._orchestrator(repository)
            if len(known) > MAX_CONVERSATIONS:
                del known[next(iter(known))]
        return known[turn.conversation.id]


def _build_response(agent: Orchestrator, turn: Turn) -> dict[str, Any]:
    if turn.input is not None:
        item = asdict(agent.triage(WorkItem(turn.input.title, turn.input.body)))
        output = {key: item[key] for key in ("kind", "urgent", "files", "questions")}
        return {"text": "", "output": output}
    if not turn.approvals:
        return {"text": agent.answer(turn.text)}
    if not agent.desk.trusted:
        return {"text": "Only a signed-in maintainer can approve or deny a call."}
    return {"text": " ".join(agent.decide(d.call.id, approved=d.approved) for d in turn.approvals)}


class _Handler(BaseHTTPRequestHandler):
    server: Service

    def do_GET(self) -> None:
        if self.path == "/health":
            self._send(HTTPStatus.OK, {"ready": True})
        else:
            self._refuse(HTTPStatus.NOT_FOUND, "Use GET /health or POST /chat.")

    def do_POST(self) -> None:
        size = self.headers.get("Content-Length", "")
        if not size.isdecimal() or int(size) > MAX_BODY_BYTES:
            return self._refuse(HTTPStatus.BAD_REQUEST, f"Send up to {MAX_BODY_BYTES:,} bytes.")
        body = self.rfile.read(int(size))
        if self.path != "/chat":
            return self._refuse(HTTPStatus.NOT_FOUND, "Use GET /health or POST /chat.")
        given = self.headers.get("Authorization")
        if given and not hmac.compare_digest(
            given.encode(), f"Bearer {self.server.token}".encode()
        ):
            return self._refuse(
                HTTPStatus.UNAUTHORIZED, "That is not the service's PIPELINE_TOKEN."
            )
        try:
            turn = Turn.model_validate_json(body)
        except ValidationError as error:
            return self._refuse(HTTPStatus.BAD_REQUEST, str(error))
        return self._send(HTTPStatus.OK, self.server.answer(turn, signed_in=bool(given)))

    def _refuse(self, status: HTTPStatus, why: str) -> None:
        self._send(status, {"error": why})

    def _send(self, status: HTTPStatus, data: object) -> None:
        body = json.dumps(data).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        pass


def main(orchestrator: type[Orchestrator], arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Serve the pipeline on loopback.")
    parser.add_argument("--port", type=int, default=PORT, help="0 takes any free port")
    port = parser.parse_args(arguments).port
    token = os.environ.get("PIPELINE_TOKEN") or DEMO_TOKEN
    try:
        service = Service(orchestrator, port=port, token=token)
    except (OSError, OverflowError) as error:
        parser.exit(2, f"Cannot listen on port {port}: {error}. Choose another with --port.\n")
    print(f"Listening on {service.url}. Stop with Ctrl-C.", flush=True)
    if token == DEMO_TOKEN:
        print(f"For the needs-auth cases: export PIPELINE_TOKEN={DEMO_TOKEN}", flush=True)
    with service, suppress(KeyboardInterrupt):
        service.serve_forever()
