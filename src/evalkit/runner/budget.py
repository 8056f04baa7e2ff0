"""The cost and token limits of a command, and the errors that stop it early."""

from collections.abc import Iterable
from typing import Self

import attrs

from evalkit.config import BudgetOptions
from evalkit.core.outcomes import Status
from evalkit.core.replies import Usage
from evalkit.results.run_info import Stop, StopKind
from evalkit.results.trial import Trial

_UNKNOWN_COST = (
    "--max-cost cannot be kept, because {} reports Usage.cost=None. Pass prices= to ChatModel, "
    "install typed-evalkit[prices], or return ek.Usage(cost=...)"
)
_UNKNOWN_TOKENS = (
    "--max-tokens cannot be kept, because {} reports no tokens. Return ek.Usage(...) with replies"
)


@attrs.define
class Budget:
    """The total usage of one command, which may consist of several runs and model calls.

    `stop` is the first reason to start no more work: a limit was reached or cannot be enforced, or
    a service returned an error that every later request would also get.
    """

    max_cost: float | None = None
    max_tokens: int | None = None
    stop: Stop | None = attrs.field(default=None, init=False)
    _cost: float = attrs.field(default=0.0, init=False)
    _token_count: int = attrs.field(default=0, init=False)

    @classmethod
    def from_options(cls, options: BudgetOptions) -> Self:
        return cls(options.get("max_cost"), options.get("max_tokens"))

    @property
    def has_limit(self) -> bool:
        return self.max_cost is not None or self.max_tokens is not None

    def request_stop(self, stop: Stop) -> None:
        """Set `stop`, unless an earlier reason is already set."""
        self.stop = self.stop or stop

    def charge_usage(self, usage: Usage, source: str, *, allow_unknown: bool = False) -> None:
        """Add `usage`. Unknown usage of `source` stops the command, unless `allow_unknown`."""
        self._cost += usage.cost or 0
        self._token_count += (usage.input_tokens or 0) + (usage.output_tokens or 0)
        if not allow_unknown:
            if self.max_cost is not None and usage.cost is None:
                self.request_stop(Stop(StopKind.MISCONFIGURED, _UNKNOWN_COST.format(source)))
            if self.max_tokens is not None and usage.total_tokens is None:
                self.request_stop(Stop(StopKind.MISCONFIGURED, _UNKNOWN_TOKENS.format(source)))
        if self.max_cost is not None and round(self._cost, 12) >= self.max_cost:
            self.request_stop(Stop(StopKind.BUDGET, f"stopped at the budget of ${self.max_cost:g}"))
        if self.max_tokens is not None and self._token_count >= self.max_tokens:
            message = f"stopped at the budget of {self.max_tokens:,} tokens"
            self.request_stop(Stop(StopKind.BUDGET, message))

    def charge_trial(
        self, trial: Trial, simulator_usage: Iterable[Usage], *, is_regrade: bool
    ) -> None:
        """Add the usage of `trial` and of simulated users. A regrade did not call the agent."""
        if not self.has_limit:
            return
        # In reverse order of calls, so that a judge of unknown cost is reported even when the
        # agent's usage exhausts the budget.
        if (judgment := trial.judgment) is not None and judgment.calls:
            has_failed = judgment.problem is not None
            self.charge_usage(judgment.usage, "the judge", allow_unknown=has_failed)
        for usage in simulator_usage:
            self.charge_usage(usage, "the simulated user")
        if not is_regrade and trial.status is not Status.SKIPPED:
            has_failed = trial.refusal is not None
            self.charge_usage(trial.usage, f"target {trial.target!r}", allow_unknown=has_failed)


def create_fatal_stop(message: str, http_status: int | None) -> Stop:
    """Return the stop for an error that every later request would also get."""
    is_client_error = http_status is not None and http_status < 500
    return Stop(StopKind.MISCONFIGURED if is_client_error else StopKind.UNREACHABLE, message)
