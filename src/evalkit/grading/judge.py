"""The judge: a model that decides the checks that code left undecided."""

import logging
import math
import os
import re
from hashlib import blake2b
from operator import attrgetter
from weakref import WeakKeyDictionary

import attrs

from evalkit._utils.errors import ConfigError, ModelError
from evalkit._utils.records import frozen
from evalkit._utils.redaction import Secrets
from evalkit._utils.text import truncate_text
from evalkit._utils.validation import format_short_repr, require_positive, require_type
from evalkit.core.capture import EvidenceKind
from evalkit.core.events import StateCaptured
from evalkit.core.ledger import Ledger, Replied
from evalkit.core.outcomes import CheckResult, Grade, Outcome
from evalkit.core.replies import Reply, Usage
from evalkit.core.scope import RunScope, get_secrets, run_scope
from evalkit.core.tool_set import ONLY_OBSERVED_CALLS
from evalkit.fingerprints.digest import compute_fingerprint
from evalkit.grading.checks.scores import decide_score
from evalkit.grading.judging.prompt import INSTRUCTIONS, PROMPT_VERSION, Question
from evalkit.models.conversion import ModelLike, to_model
from evalkit.models.invoke import (
    DEFAULT_TIMEOUT,
    DescribedModel,
    call_model_with_timeout,
    get_model_name,
    get_model_settings,
)
from evalkit.models.providers import PROVIDERS
from evalkit.models.request import Model
from evalkit.results.judgment import JudgeInfo, Judgment, VerdictCache
from evalkit.targets.target import Target
lazy from evalkit.grading.judging.answers import Verdict, find_misquotations, parse_verdicts
lazy from evalkit.grading.judging.caches import JudgeCache, MemoryCache, StoreCache
lazy from evalkit.models.structured import InvalidAnswerError

logger = logging.getLogger(__name__)

MAX_TRANSCRIPT_CHARACTERS = 5_000_000

_MAX_ANSWER_LENGTH = 20_000
_MAX_REASON_LENGTH = 2_000
_ZERO_USAGE = Usage(0, 0, 0.0)
_CHECK_FIELDS = list(attrs.fields_dict(CheckResult))
_get_fields_after_score = attrgetter(*_CHECK_FIELDS[_CHECK_FIELDS.index("score") + 1 :])


def _convert_model(model: ModelLike) -> Model:
    return to_model("A judge's model", model)


@frozen(eq=False, repr=False)
class Judge:
    """A model that decides judged checks, such as `requires_judgment`. It never overrules code.

    Any error of the model leaves the checks undecided, with the cause as their detail. Known
    secrets are sent only as markers.

    Args:
        model: A `ChatModel`, a Pydantic AI model, or a function from a `ModelRequest` to text.
        allow_same_model: Whether to accept a target that uses `model`.
        timeout: The timeout for each answer, in seconds.
        cache: `True` caches verdicts in the store, and `False` disables caching. By default a
            `ChatModel`'s verdicts are stored, and a function's are cached for one run, since it may
            depend on files or the environment.

    Raises:
        ConfigError: If an argument is invalid.
    """

    model: Model = attrs.field(converter=_convert_model)
    allow_same_model: bool = attrs.field(default=False, kw_only=True)
    timeout: float = attrs.field(default=DEFAULT_TIMEOUT, kw_only=True)
    cache: bool | None = attrs.field(
        default=None, kw_only=True, metadata={"fingerprint_default": True}
    )
    _identity: Identity = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        require_type("allow_same_model", self.allow_same_model, bool)
        require_positive("timeout", self.timeout)
        if self.cache is not None:
            require_type("cache", self.cache, bool)
        object.__setattr__(self, "_identity", get_identity(self.model))

    def __repr__(self) -> str:
        return f"<Judge {get_model_name(self.model)}>"

    def info(self) -> JudgeInfo:
        """Return the judge's model, settings and fingerprint, computed once for each run."""
        scope = run_scope.get()
        if scope is None:
            return self._build_info()
        return scope.get_or_create(self, lambda: self._join_run(scope))

    def require_independent(self, target: Target) -> None:
        """Verify that a target does not use the judge's model.

        Args:
            target: The target whose replies will be judged.

        Raises:
            ConfigError: If it does, and `allow_same_model` is false.
        """
        if not self.allow_same_model and target_uses_model(self.model, target):
            raise ConfigError(
                f"The judge and the target {target.name!r} are the same model, "
                f"{get_model_name(self.model)}, and models favour their own answers. Use another "
                "model, or pass ek.Judge(model, allow_same_model=True)."
            )

    async def settle(
        self,
        ledger: Ledger,
        grade: Grade,
        *,
        cache: VerdictCache | None = None,
        secrets: Secrets | None = None,
    ) -> tuple[Grade, Judgment | None]:
        """Judge the checks of a grade that await a judge. Model errors are recorded, not raised.

        Args:
            ledger: The transcript to judge.
            grade: The result of the code checks.
            cache: The store's verdict cache, if any.
            secrets: The secrets to mask. Defaults to those of the current run.

        Returns:
            The updated grade and the `Judgment`. The latter is `None`, and the model is not called,
                if no check awaits a judge. In a failed `grade`, only ratings do.
        """
        info = self.info()  # Registers the model's credentials, even if it is not called.
        # A mean rating would be biased without the trials that failed.
        is_failed = grade.outcome is Outcome.FAILED
        open_checks = {
            check.name: check
            for check in grade.checks
            if check.awaits_judge and (check.scale or not is_failed)
        }
        if not open_checks:
            return grade, None
        secrets = secrets or get_secrets()
        if run_scope.get() is None:
            self._register_credentials(secrets)
        question = Question.from_ledger(ledger, open_checks.values(), secrets)
        masked_verdicts, judgment = await self._get_verdicts(
            question, info, self._select_cache(cache)
        )
        verdicts = {
            question.check_names[name]: verdict for name, verdict in masked_verdicts.items()
        }
        gap = _find_gap(ledger)
        checks = [
            _apply_verdict(check, verdicts.get(check.name), judgment, gap)
            if check.name in open_checks
            else check
            for check in grade.checks
        ]
        return Grade(tuple(checks)), judgment

    def _join_run(self, scope: RunScope) -> JudgeInfo:
        async def record_model_state() -> None:
            self._identity.record_state(self.model)

        scope.add_close_callback(record_model_state)
        self._register_credentials(scope.secrets)
        return self._build_info()

    def _register_credentials(self, secrets: Secrets) -> None:
        model: object = self.model
        if isinstance(model, DescribedModel):
            for credential in model.list_credentials():
                secrets.add_candidate(credential)

    def _select_cache(self, store_cache: VerdictCache | None) -> JudgeCache | None:
        if store_cache is None or self.cache is False:
            return None
        scope = run_scope.get()
        model: object = self.model
        if self.cache or isinstance(model, DescribedModel) or scope is None:
            return StoreCache(store_cache)
        return scope.get_or_create(MemoryCache, MemoryCache)

    def _build_info(self) -> JudgeInfo:
        model = self._identity.compute_digest(self.model)
        digest = compute_fingerprint((model, PROMPT_VERSION, INSTRUCTIONS)).digest
        return JudgeInfo(
            get_model_name(self.model), get_model_settings(self.model), PROMPT_VERSION, digest
        )

    async def _get_verdicts(
        self, question: Question, info: JudgeInfo, cache: JudgeCache | None
    ) -> tuple[dict[str, Verdict], Judgment]:
        if (length := len(question.untrusted_text)) > MAX_TRANSCRIPT_CHARACTERS:
            problem = (
                f"The judge was not asked: the transcript has {length:,} characters, and the limit "
                f"is {MAX_TRANSCRIPT_CHARACTERS:,}."
            )
            return {}, Judgment(info, 0, _ZERO_USAGE, problem)
        prompt = question.format_prompt()
        key_source = f"{info.fingerprint}{self._identity.salt}{prompt}"
        key_source += "".join([attachment.sha256 for attachment in question.attachments])
        key = blake2b(key_source.encode(), digest_size=32).hexdigest()
        if cache is not None and (cached_verdicts := cache.get_verdicts(key, question)):
            return cached_verdicts, Judgment(info, 0, _ZERO_USAGE)
        verdicts, judgment = await self._request_verdicts(question, prompt, info)
        if run_scope.get() is None:
            self._identity.record_state(self.model)
        if cache is not None and judgment.problem is None:
            cache.add_verdicts(key, question, verdicts)
        return verdicts, judgment

    async def _request_verdicts(
        self, question: Question, prompt: str, info: JudgeInfo
    ) -> tuple[dict[str, Verdict], Judgment]:
        """Call the model, and retry once if its answer was malformed."""
        replies: list[Reply] = []
        for call_count in (1, 2):
            request = question.build_request(prompt, info.settings.get("api"))
            try:
                reply = await call_model_with_timeout(self.model, request, self.timeout)
            except ModelError as error:
                judgment = _create_judgment(
                    info, call_count, replies, f"The judge gave no verdict. {error}"
                )
                return {}, attrs.evolve(judgment, fatal=error.fatal, status=error.status)
            replies.append(reply)
            try:
                verdicts = parse_verdicts(reply, question, self.model)
            except InvalidAnswerError as error:
                problem = f"The judge's answer was not accepted: {error}."
                prompt += f"\n\nYour last answer could not be used: {error}."
                logger.debug("Rejected answer %d of judge %s", call_count, info.model)
                if not error.is_retryable:
                    break
            else:
                verdicts, omission = _select_supported(verdicts, question)
                return verdicts, _create_judgment(info, call_count, replies, omission)
        return {}, _create_judgment(info, len(replies), replies, problem)


def _select_supported(
    verdicts: dict[str, Verdict], question: Question
) -> tuple[dict[str, Verdict], str | None]:
    """Return the verdicts that stand, and why some criteria have none, if any do not."""
    problems = []
    if len(verdicts) < len(question.criteria):
        problems.append("The judge's answer left out some of the criteria.")
    # The model is not asked again: it could then pass by quoting nothing.
    for name, quotation in find_misquotations(verdicts, question).items():
        del verdicts[name]
        problems.append(
            f"The judge's verdict on {format_short_repr(name)} was not accepted: it quotes "
            f"{format_short_repr(quotation)}, which is not in the transcript."
        )
    return verdicts, " ".join(problems) or None


def _find_gap(ledger: Ledger) -> str | None:
    """Return why a graded reply's text or calls, or the state, are partial, if any are.

    Calls that the agent did not report at all are left to the judge, which is told so: an agent
    that returns a plain string must be able to pass a criterion about its text.
    """
    for entry in ledger.entries:
        if (
            isinstance(entry, Replied)
            and entry.graded
            and (entry.reply.gaps or entry.reply.cut_off)
        ):
            gaps = (gap for gap in entry.reply.gaps if gap != ONLY_OBSERVED_CALLS)
            reasons = (gap.reason for gap in gaps if gap.kind is EvidenceKind.TOOL_CALLS)
            if gap := entry.reply.find_gap(EvidenceKind.TEXT) or next(reasons, None):
                return gap
    for event in ledger.events:
        if isinstance(event, StateCaptured):
            return event.gap
    return None


def _create_judgment(
    info: JudgeInfo, call_count: int, replies: list[Reply], problem: str | None
) -> Judgment:
    answer = None
    if problem is not None and replies:
        answer = truncate_text(replies[-1].text or replies[-1].reasoning, _MAX_ANSWER_LENGTH)
    return Judgment(
        info, call_count, Usage.total([reply.usage for reply in replies]), problem, answer
    )


def _apply_verdict(
    check: CheckResult, verdict: Verdict | None, judgment: Judgment, gap: str | None
) -> CheckResult:
    if verdict is None:
        return attrs.evolve(check, detail=judgment.problem or check.detail, judged=True)
    outcome, score = verdict.outcome, None
    reason = truncate_text(verdict.reason.strip(), _MAX_REASON_LENGTH) or "the judge gave no reason"
    if (
        check.scale
        and outcome is not Outcome.UNDECIDED
        and isinstance(verdict.rating, (int, float))
    ):
        score, minimum = float(verdict.rating), check.scale.minimum
        outcome, summary = decide_score(score, -math.inf if minimum is None else minimum, math.inf)
        reason = f"{summary}: {reason}"
    if gap and outcome is Outcome.PASSED:
        detail = f"the judge found no fault, but the transcript is partial: {gap}"
        return attrs.evolve(check, detail=detail, judged=True)
    # Not `attrs.evolve`, which takes twice as long.
    return CheckResult(
        check.name,
        outcome,
        reason,
        check.advisory,
        check.criterion,
        True,
        tuple(dict.fromkeys(verdict.cites or ())),
        score,
        *_get_fields_after_score(check),
    )


_SNAPSHOT_SUFFIX = re.compile(r"[-:@](latest|\d{8}|\d{4}-\d\d-\d\d)$")


def target_uses_model(model: Model, target: Target) -> bool:
    """Return whether `target` uses `model`, according to the model names."""
    if target.model is None or _normalize_model_name(target.model) != _normalize_model_name(
        get_model_name(model)
    ):
        return False
    # Lambdas, and functions from one factory, share a name without being one model.
    target_model = getattr(target.factory, "model", None)
    if target_model is None or isinstance(target_model, DescribedModel):
        return True
    return compute_fingerprint(target_model).digest == compute_fingerprint(model).digest


def _normalize_model_name(name: str) -> str:
    """Remove the provider and date: `openai/GPT-5-2025-08-07` becomes `gpt-5`."""
    name = _SNAPSHOT_SUFFIX.sub("", name.strip().lower().rpartition("/")[2])
    provider, _, rest = name.partition(":")
    return rest if rest and provider in PROVIDERS else name


class Identity:
    """A model's digest, which ignores changes that the model makes to its own state.

    A function that counts its calls mutates its captured values, but is still the same judge. The
    digest changes only if the state differs from that which `record_state` last recorded.
    """

    def __init__(self) -> None:
        self._digest = ""
        self._last_digest: str | None = None
        self._random_salt = os.urandom(8).hex()
        self.salt = ""

    def compute_digest(self, model: object) -> str:
        """Return the digest. If it has gaps, set `salt` so that no other model shares its cache."""
        if isinstance(model, DescribedModel):
            return compute_fingerprint((model.name, model.get_settings())).digest
        fingerprint = compute_fingerprint(model)
        if fingerprint.digest != self._last_digest:
            self._digest = self._last_digest = fingerprint.digest
            self.salt = self._random_salt if fingerprint.gaps else ""
        return self._digest

    def record_state(self, model: object) -> None:
        """Record the state of `model` after it has been called."""
        if not isinstance(model, DescribedModel):
            self._last_digest = compute_fingerprint(model).digest


_identities: WeakKeyDictionary[object, Identity] = WeakKeyDictionary()


def get_identity(model: object) -> Identity:
    """Return the `Identity` that all judges with this `model` object share."""
    try:
        return _identities.setdefault(model, Identity())
    except TypeError:  # `model` is unhashable, or does not support weak references.
        return Identity()
