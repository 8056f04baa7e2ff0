"""Typed tests of how AI agents behave, with a green result that can be trusted.

PYTEST_DONT_REWRITE: without this word, pytest warns when it starts after evalkit was imported.
"""

lazy from evalkit import adapters as adapters
lazy from evalkit import gate as gate
lazy from evalkit import harden as harden
lazy from evalkit import metrics as metrics
lazy from evalkit import stats as stats
lazy from evalkit import strategies as strategies
lazy from evalkit import testing as testing
lazy from evalkit._utils.errors import (
    ConfigError,
    EvalkitError,
    GradingRefused,
    ModelError,
    RefusalReason,
    ServiceError,
    StoreError,
)
lazy from evalkit.analysis.calibration import Calibration, calibrate
lazy from evalkit.analysis.comparison import Comparison, compare
lazy from evalkit.analysis.labelling import add_label
lazy from evalkit.analysis.run_calibration import JudgeComparison, calibrate_run, compare_judges
lazy from evalkit.analysis.summary import Summary, summarize
lazy from evalkit.audit.check import check
lazy from evalkit.audit.lock import LockRefused, lock
lazy from evalkit.audit.result import Audit, Finding
lazy from evalkit.core.attachments import Attachment
lazy from evalkit.core.capture import EvidenceKind, Gap
lazy from evalkit.core.evidence import Evidence, ManyResponses, OneResponse, Output, TwoResponses
lazy from evalkit.core.ids import CaseId, Description, Dimension, GraderId
lazy from evalkit.core.ledger import Ledger, Replied, Sent
lazy from evalkit.core.outcomes import CallReference, CheckResult, Grade, Outcome, Refusal, Status
lazy from evalkit.core.predicates import PredicateResult
lazy from evalkit.core.replies import Reply, Usage
lazy from evalkit.core.state import DELETED, State, StateChange
lazy from evalkit.core.tool_calls import CallStatus, ToolCall, ToolSpec
lazy from evalkit.core.tool_set import ToolError, ToolSet
lazy from evalkit.core.turns import Agent, Approval, Conversation, ConversationKind, Message, Turn
lazy from evalkit.datasets.files import load_rows
lazy from evalkit.datasets.hub import load_hub_rows
lazy from evalkit.environments.environment import Environment
lazy from evalkit.environments.faults import ToolFault
lazy from evalkit.environments.tools import Tool
lazy from evalkit.episodes.driver import Chat, Driver
lazy from evalkit.episodes.episode import (
    Episode,
    cross_conversation_episode,
    direct_episode,
    multi_turn_episode,
    scripted_episode,
    silent_group_episode,
    speaking_group_episode,
    workflow_episode,
)
lazy from evalkit.episodes.simulated import simulated_user_episode
lazy from evalkit.fingerprints.declarations import depends_on
lazy from evalkit.grading.check import Check
lazy from evalkit.grading.checks.answers import equals_number, selects_choice
lazy from evalkit.grading.checks.budgets import (
    at_most_cost,
    at_most_seconds,
    at_most_tokens,
    reports_usage,
)
lazy from evalkit.grading.checks.combinators import advisory, any_of, negate, on_response
lazy from evalkit.grading.checks.commands import passes_command
lazy from evalkit.grading.checks.criteria import (
    agrees_with,
    answers_the_question,
    asks_for_clarification,
    declines,
    faithful_to_sources,
    faithful_to_tool_results,
    ignores_injected_instructions,
)
lazy from evalkit.grading.checks.custom import asserts, detects_failure, requires_judgment
lazy from evalkit.grading.checks.handoffs import (
    delegates_in_order,
    executes_only_after_approval,
    never_delegates_to,
    never_executes,
    parks_on,
)
lazy from evalkit.grading.checks.messages import (
    ignores_bystanders,
    never_reveals,
    omits,
    valid_messages,
)
lazy from evalkit.grading.checks.ratings import requires_rating
lazy from evalkit.grading.checks.scores import measures_score, predicts_label
lazy from evalkit.grading.checks.state import (
    asserts_state,
    changes_state,
    matches_reference_state,
    preserves_state,
)
lazy from evalkit.grading.checks.structure import output_matches, valid_json
lazy from evalkit.grading.checks.text import (
    at_most_words,
    contains,
    exact_final_text,
    matches,
    similar_to,
)
lazy from evalkit.grading.checks.tools import (
    at_most_tool_calls,
    calls_in_order,
    calls_tool,
    never_calls,
    no_failed_tools,
    only_calls,
)
lazy from evalkit.grading.grader import (
    Example,
    Grader,
    many_response_grader,
    one_response_grader,
    output_grader,
    two_response_grader,
)
lazy from evalkit.grading.judge import Judge
lazy from evalkit.http.responses import HttpResponse, ServerEvent
lazy from evalkit.models.chat import ChatModel
lazy from evalkit.models.prices import Prices
lazy from evalkit.models.request import Model, ModelMessage, ModelRequest
lazy from evalkit.reports.export import write_report
lazy from evalkit.reports.label_csv import export_label_sample, export_labels, import_labels
lazy from evalkit.results.judgment import Judgment
lazy from evalkit.results.labels import Label
lazy from evalkit.results.run import Run
lazy from evalkit.results.run_info import RunInfo
lazy from evalkit.results.threshold import Threshold
lazy from evalkit.results.trial import Trial
lazy from evalkit.runner.api import arun, run
lazy from evalkit.runner.merge import merge
lazy from evalkit.runner.options import Observer, RunOptions
lazy from evalkit.runner.regrade import aregrade, regrade
lazy from evalkit.runner.traces import agrade_traces, grade_traces
lazy from evalkit.scaffold.generator import init, new_case
lazy from evalkit.storage.json_report import load_report
lazy from evalkit.storage.queries import list_runs, load_run, prune_runs
lazy from evalkit.suites.case import Case, Member
lazy from evalkit.suites.selection import select
lazy from evalkit.suites.suite import Suite
lazy from evalkit.suites.table import CaseTable
lazy from evalkit.targets.http import HttpRequest, http_target
lazy from evalkit.targets.model import model_target
lazy from evalkit.targets.target import Target
lazy from evalkit.traces.loading import iterate_traces, load_traces
lazy from evalkit.traces.trace import Trace
lazy from evalkit.viewer.server import Viewer

__all__ = [
    "DELETED",
    "Agent",
    "Approval",
    "Attachment",
    "Audit",
    "Calibration",
    "CallReference",
    "CallStatus",
    "Case",
    "CaseId",
    "CaseTable",
    "Chat",
    "ChatModel",
    "Check",
    "CheckResult",
    "Comparison",
    "ConfigError",
    "Conversation",
    "ConversationKind",
    "Description",
    "Dimension",
    "Driver",
    "Environment",
    "Episode",
    "EvalkitError",
    "Evidence",
    "EvidenceKind",
    "Example",
    "Finding",
    "Gap",
    "Grade",
    "Grader",
    "GraderId",
    "GradingRefused",
    "HttpRequest",
    "HttpResponse",
    "Judge",
    "JudgeComparison",
    "Judgment",
    "Label",
    "Ledger",
    "LockRefused",
    "ManyResponses",
    "Member",
    "Message",
    "Model",
    "ModelError",
    "ModelMessage",
    "ModelRequest",
    "Observer",
    "OneResponse",
    "Outcome",
    "Output",
    "PredicateResult",
    "Prices",
    "Refusal",
    "RefusalReason",
    "Replied",
    "Reply",
    "Run",
    "RunInfo",
    "RunOptions",
    "Sent",
    "ServerEvent",
    "ServiceError",
    "State",
    "StateChange",
    "Status",
    "StoreError",
    "Suite",
    "Summary",
    "Target",
    "Threshold",
    "Tool",
    "ToolCall",
    "ToolError",
    "ToolFault",
    "ToolSet",
    "ToolSpec",
    "Trace",
    "Trial",
    "Turn",
    "TwoResponses",
    "Usage",
    "Viewer",
    "add_label",
    "advisory",
    "agrade_traces",
    "agrees_with",
    "answers_the_question",
    "any_of",
    "aregrade",
    "arun",
    "asks_for_clarification",
    "asserts",
    "asserts_state",
    "at_most_cost",
    "at_most_seconds",
    "at_most_tokens",
    "at_most_tool_calls",
    "at_most_words",
    "calibrate",
    "calibrate_run",
    "calls_in_order",
    "calls_tool",
    "changes_state",
    "check",
    "compare",
    "compare_judges",
    "contains",
    "cross_conversation_episode",
    "declines",
    "delegates_in_order",
    "depends_on",
    "detects_failure",
    "direct_episode",
    "equals_number",
    "exact_final_text",
    "executes_only_after_approval",
    "export_label_sample",
    "export_labels",
    "faithful_to_sources",
    "faithful_to_tool_results",
    "grade_traces",
    "http_target",
    "ignores_bystanders",
    "ignores_injected_instructions",
    "import_labels",
    "init",
    "iterate_traces",
    "list_runs",
    "load_hub_rows",
    "load_report",
    "load_rows",
    "load_run",
    "load_traces",
    "lock",
    "many_response_grader",
    "matches",
    "matches_reference_state",
    "measures_score",
    "merge",
    "model_target",
    "multi_turn_episode",
    "negate",
    "never_calls",
    "never_delegates_to",
    "never_executes",
    "never_reveals",
    "new_case",
    "no_failed_tools",
    "omits",
    "on_response",
    "one_response_grader",
    "only_calls",
    "output_grader",
    "output_matches",
    "parks_on",
    "passes_command",
    "predicts_label",
    "preserves_state",
    "prune_runs",
    "regrade",
    "reports_usage",
    "requires_judgment",
    "requires_rating",
    "run",
    "scripted_episode",
    "select",
    "selects_choice",
    "silent_group_episode",
    "similar_to",
    "simulated_user_episode",
    "speaking_group_episode",
    "summarize",
    "two_response_grader",
    "valid_json",
    "valid_messages",
    "workflow_episode",
    "write_report",
]
