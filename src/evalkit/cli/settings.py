"""Command-line flags merged over the configuration file, and the objects that they name."""

from collections.abc import Iterable
from typing import Any

from evalkit._utils.errors import ConfigError
from evalkit.config import read_config
lazy from evalkit._utils.redaction import SecretVariable
lazy from evalkit.grading.judge import Judge
lazy from evalkit.suites import loading
lazy from evalkit.suites.suite import Suite
lazy from evalkit.targets.target import Target

_DEFAULT_TARGET = "evals:target"


class Settings:
    """The effective settings of a command. A flag that is `None` or an empty list is not set."""

    def __init__(self, **flags: Any) -> None:
        overrides = {name: value for name, value in flags.items() if value not in (None, [])}
        config = read_config()
        # The file's default selection must not filter out what a flag selects.
        if "cases" in overrides:
            config.pop("tags", None)
        if "exclude_tags" in config:
            tags = set(overrides.get("tags", ()))
            config["exclude_tags"] = [tag for tag in config["exclude_tags"] if tag not in tags]
        self.values: dict[str, Any] = {**config, **overrides}

    @property
    def suite_specs(self) -> list[str]:
        return list(self.values.get("suite") or [loading.DEFAULT_SUITE])

    @property
    def store(self) -> str:
        return str(self.values.get("store", ".evalkit"))

    def load_suite(self) -> Suite:
        return loading.load_suite(self.suite_specs)

    def load_targets(self) -> tuple[Target, ...]:
        if "target" not in self.values:
            try:
                loading.load_object(_DEFAULT_TARGET, "target")
            except ConfigError as error:
                raise ConfigError(
                    "No target is set. Pass --target module:attribute, or set `target` in "
                    "evalkit.toml."
                ) from error
        return loading.load_targets(self.values.get("target", [_DEFAULT_TARGET]))

    def load_judge(self) -> Judge | None:
        return loading.load_judge(self.values["judge"]) if self.values.get("judge") else None

    def load_options(self, names: Iterable[str]) -> Any:
        """Return the settings in `names` as keyword arguments, with the judge loaded."""
        names = set(names)
        options = {name: value for name, value in self.values.items() if name in names}
        if "judge" in names:
            options["judge"] = self.load_judge()
        if "secrets" in names:
            options["secrets"] = [*map(SecretVariable, self.values.get("secret_env", ()))]
        return options
