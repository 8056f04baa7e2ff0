"""The identity of a run's agents and grading revision, and the checks against mixing two."""

import json
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import takewhile
from typing import Any, Self

import attrs

from evalkit._utils.errors import ConfigError
from evalkit._utils.json_value import to_json_value
from evalkit._utils.records import frozen
from evalkit._utils.redaction import Secrets, find_credentials
from evalkit.fingerprints.digest import compute_fingerprint
from evalkit.results.run_info import GRADING_REVISION, RunInfo, TargetInfo, strip_setting
from evalkit.storage.store import DEFAULT_STORE
lazy from evalkit.fingerprints.agents import fingerprint_agent
lazy from evalkit.runner.options import collect_secrets
lazy from evalkit.targets.target import Target

_EXCERPT_LENGTH, _CONTEXT_LENGTH = 60, 20

# The fingerprint of an agent's code after a run, mapped to the one that it had before.
_initial_fingerprints: dict[str, str] = {}


@frozen
class SettingChange:
    """A setting in which two targets differ. It is empty in a target that lacks it."""

    name: str
    old: str
    new: str

    def strip(self) -> Self:
        """Return the change without the text of a system prompt."""
        old, new = (strip_setting(self.name, value) for value in (self.old, self.new))
        return attrs.evolve(self, old=old, new=new)

    def format_values(self) -> list[str]:
        """Return an excerpt of `old` and of `new`, around their first difference."""
        start = 0
        if max(len(self.old), len(self.new)) > _EXCERPT_LENGTH:
            prefix = takewhile(bool, map(str.__eq__, self.old, self.new, strict=False))
            start = max(0, sum(prefix) - _CONTEXT_LENGTH)
        end = start + _EXCERPT_LENGTH
        return [
            "..." * bool(start) + value[start:end] + "..." * (len(value) > end) or "(none)"
            for value in (self.old, self.new)
        ]


def describe_targets(
    targets: Sequence[Target], options: Mapping[str, Any]
) -> tuple[TargetInfo, ...]:
    """Return each target's fingerprint and settings, with the run's secrets redacted."""
    secrets, infos = collect_secrets(options.get("secrets")), []
    for target in targets:
        values = _read_settings(target)
        digest = fingerprint_agent(values["code"])
        values["code"] = _initial_fingerprints.get(digest, digest)
        data = to_json_value(values)
        credentials = Secrets(find_credentials(data))
        data.pop("credentials", None)
        # A replaced key is not another agent, so keys are redacted before the digest is taken.
        settings = {name: credentials.redact(text) for name, text in _flatten_settings("", data)}
        redacted = {secrets.redact(name): secrets.redact(text) for name, text in settings.items()}
        infos.append(TargetInfo(target.name, compute_fingerprint(settings).digest, redacted))
    return tuple(infos)


@contextmanager
def ignore_state_changes(targets: Sequence[Target]) -> Iterator[None]:
    """Keep what agents do to their own data in this block out of their later fingerprints."""
    before = [fingerprint_agent(_read_settings(target)["code"]) for target in targets]
    try:
        yield
    finally:
        for target, digest in zip(targets, before, strict=True):
            after = fingerprint_agent(_read_settings(target)["code"])
            _initial_fingerprints.setdefault(after, _initial_fingerprints.get(digest, digest))


def diff_targets(old: TargetInfo | None, new: TargetInfo | None) -> tuple[SettingChange, ...]:
    """Return the settings that differ. A target that was stored without any differs in none."""
    if old is None or new is None or old.fingerprint == new.fingerprint:
        return ()
    changes = [
        SettingChange(name, old.settings.get(name, ""), new.settings.get(name, ""))
        for name in {**old.settings, **new.settings}
    ]
    return tuple(change for change in changes if change.strip().old != change.strip().new) or (
        SettingChange("fingerprint", old.fingerprint, new.fingerprint),
    )


def combine_targets(targets: Sequence[TargetInfo]) -> TargetInfo:
    """Describe a target whose trials came from all of `targets`. Each differing value is listed."""
    digests = sorted({target.fingerprint for target in targets})
    if len(digests) == 1:
        return targets[0]
    settings = {
        name: " | ".join(dict.fromkeys(target.settings.get(name, "") for target in targets))
        for name in dict.fromkeys(name for target in targets for name in target.settings)
    }
    return TargetInfo(targets[0].name, compute_fingerprint(digests).digest, settings)


def require_same_target(old: TargetInfo | None, new: TargetInfo, context: str) -> None:
    """Raise `ConfigError`, starting with `context`, if the two are different agents."""
    if changes := diff_targets(old, new):
        details = ", ".join(
            "{} ({} -> {})".format(change.name, *change.strip().format_values())
            for change in changes
        )
        raise ConfigError(
            f"{context}: target {new.name!r} differs in {details}, so the results would come from "
            "two agents. Start a new run, or pass --allow-changed-target "
            "(allow_changed_target=True in Python)."
        )


def require_current_grading(info: RunInfo, action: str, options: Mapping[str, Any]) -> None:
    """Raise `ConfigError` if other versions of the built-in checks graded the run."""
    if info.grading_revision != GRADING_REVISION:
        reason = (
            f"it has grading revision {info.grading_revision}, and this evalkit's built-in checks "
            f"have revision {GRADING_REVISION}"
        )
        raise create_regrade_error(info, action, reason, options)


def create_regrade_error(
    info: RunInfo, action: str, reason: str, options: Mapping[str, Any]
) -> ConfigError:
    """Return the error for an `action` that is possible once the run is regraded."""
    store = str(options.get("store") or DEFAULT_STORE)
    command = [
        "evalkit",
        "regrade",
        info.id,
        *([] if store == DEFAULT_STORE else ["--store", store]),
    ]
    return ConfigError(
        f"Cannot {action} run {info.id}: {reason}. Regrade it, and then {action} the result: "
        f"{shlex.join(command)}"
    )


def _read_settings(target: Target) -> dict[str, Any]:
    """A built-in target's factory describes itself. Any other is the user's code.

    The objects under `code` are fingerprinted. The values under `credentials` are only redacted.
    """
    factory: Any = target.factory
    is_described = hasattr(type(factory), "describe_agent")
    described = factory.describe_agent() if is_described else {"code": factory}
    return {
        "model": target.model,
        "tools": target.tools and sorted(target.tools),
        **described,
        "settings": dict(target.settings),
    }


def _flatten_settings(name: str, value: object) -> Iterator[tuple[str, str]]:
    """Yield each value as text under its dotted name, without the empty ones."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flatten_settings(f"{name}.{key}" if name else key, item)
    elif isinstance(value, list) and any(isinstance(item, (dict, list)) for item in value):
        yield from _flatten_settings(name, {str(index): each for index, each in enumerate(value)})
    elif isinstance(value, str):
        if value:
            yield name, value
    elif value is not None and value != []:
        yield name, json.dumps(value)
