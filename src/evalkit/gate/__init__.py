"""Six ordered checks on a code change, with failures returned to the agent that wrote it."""

lazy from evalkit.gate.api import run_gate
lazy from evalkit.gate.result import (
    Failure,
    GateResult,
    GateStatus,
    Handoff,
    Stage,
    StageStatus,
    Try,
)

__all__ = [
    "Failure",
    "GateResult",
    "GateStatus",
    "Handoff",
    "Stage",
    "StageStatus",
    "Try",
    "run_gate",
]
