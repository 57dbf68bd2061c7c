"""Contract rules: their declaration, execution and verdicts."""

import inspect
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from textwrap import fill, indent
from typing import Any, Literal

import torch

import modalbridge as mb

from ..config.registry import KINDS, ConfiguredPlugin
from .assertions import Violation, require


@dataclass(frozen=True)
class Verdict:
    """The result of one rule. `detail` is the failure and its fix, or the reason for skipping."""

    rule: str
    status: Literal["ok", "broken", "skipped"]
    detail: str = ""

    def __str__(self) -> str:
        if self.status != "broken":
            return f"{self.status:<8}{self.rule}{self.detail and f' ({self.detail})'}"
        lines = (fill(line, 90, break_long_words=False) for line in self.detail.splitlines())
        return f"BROKEN  {self.rule}\n" + indent("\n".join(lines), " " * 10)


@dataclass(frozen=True)
class Report:
    """The verdicts for the plugin `name` of `kind`. `cases` lists the test case labels."""

    kind: str
    name: str
    cases: list[str]
    verdicts: list[Verdict]

    @property
    def broken(self) -> list[str]:
        """Names of the failed rules."""
        return [verdict.rule for verdict in self.verdicts if verdict.status == "broken"]

    def __str__(self) -> str:
        run_count = sum(verdict.status != "skipped" for verdict in self.verdicts)
        outcome = f"fails {len(self.broken)} of" if self.broken else "passes all"
        summary = f"The {self.kind} {self.name} {outcome} {run_count} applicable rule(s)."
        heading = f"Tested with {'; '.join(self.cases)}."
        return "\n".join([heading, *map(str, self.verdicts), summary])


class ContractError(mb.PluginError):
    """Raised when a plugin fails at least one rule. `report` has the verdicts."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report


class Skipped(Exception):
    """Raised by a rule that does not apply to the plugin. The message states the reason."""


@dataclass
class Case:
    """A configured plugin under test. Subclasses add the test inputs for their plugin kind."""

    label: str
    configured: ConfiguredPlugin[Any]

    def get_arguments(self) -> tuple[Any, ...]:
        """Return the plugin's constructor arguments that follow its config."""
        return ()

    def validate(self) -> None:
        """Raise SettingError if the plugin's config rejects the inputs of this case."""

    def build_plugin(self, seed: int = 0) -> Any:
        """Instantiate the plugin with torch's generator seeded by `seed`."""
        with mb.use_torch_seed(seed):
            return self.configured.build(*self.get_arguments())


@dataclass(frozen=True)
class Rule[C: Case]:
    """A named test. If it fails, `hint` is reported, and `blocking` skips all later rules."""

    name: str
    test: Callable[[C], None]
    hint: str
    blocking: bool


class Contract[C: Case]:
    """The rules for one plugin kind, in execution order."""

    def __init__(self) -> None:
        hint = (
            "Subclass the kind's base class, implement its abstract methods and pass the arguments "
            "to super().__init__. Reject unsupported inputs in the config's check()."
        )
        self.rules = [Rule[C]("builds", _check_construction, hint, blocking=True)]

    def add_rule(self, name: str, hint: str) -> Callable[[Callable[[C], None]], None]:
        """Return a decorator that appends its function as the test of the rule `name`."""
        return lambda test: self.rules.append(Rule(name, test, hint, blocking=False))

    def add_blocking_rule(self, name: str, hint: str) -> Callable[[Callable[[C], None]], None]:
        """Like `add_rule`, but all later rules are skipped if the rule `name` fails."""
        return lambda test: self.rules.append(Rule(name, test, hint, blocking=True))

    def run_rules(self, cases: list[C]) -> Report:
        """Run each rule on all `cases`, skipping the rules after a failed blocking rule."""
        verdicts = []
        for index, rule in enumerate(self.rules):
            verdicts.append(_run_rule(rule, cases))
            if rule.blocking and verdicts[-1].status == "broken":
                reason = f"requires {rule.name}"
                verdicts += [Verdict(x.name, "skipped", reason) for x in self.rules[index + 1 :]]
                break
        plugin = cases[0].configured.plugin
        return Report(plugin.kind, plugin.name, [case.label for case in cases], verdicts)


def _check_construction(case: Case) -> None:
    plugin = case.configured.plugin
    cls, kind = plugin.load(), KINDS[plugin.kind]
    is_subclass = inspect.isclass(cls) and issubclass(cls, kind.interface)
    require(is_subclass, f"{cls!r} is not a subclass of mb.{kind.interface_name}")
    config = getattr(case.build_plugin(), "config", None)
    require(config == case.configured.config, "`config` differs from the constructor argument")


def _run_rule[C: Case](rule: Rule[C], cases: list[C]) -> Verdict:
    skip_reasons = []
    for case in cases:
        try:
            with mb.use_torch_seed(0), torch.enable_grad():
                rule.test(case)
        except Skipped as reason:
            skip_reasons.append(str(reason))
        except Exception as error:  # Third-party code may raise any exception.
            message = str(error) if isinstance(error, Violation) else _format_error(error, case)
            return Verdict(rule.name, "broken", f"With {case.label}, {message}.\n{rule.hint}")
    if len(skip_reasons) == len(cases):
        return Verdict(rule.name, "skipped", skip_reasons[0])
    return Verdict(rule.name, "ok")


def _format_error(error: Exception, case: Case) -> str:
    """Format `error` with the innermost traceback location in the plugin's package."""
    target = case.configured.plugin.target
    module = target.partition(":")[0] if isinstance(target, str) else target.__module__
    locations = [
        f" at {frame.f_code.co_filename}:{line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] == module.partition(".")[0]
    ]
    return f"{type(error).__name__} was raised{''.join(locations[-1:])}: {str(error).rstrip('.')}"


def filter_supported[C: Case](cases: list[C], hint: str) -> list[C]:
    """Return the `cases` whose `validate` raises no SettingError.

    Raises:
        InputError: If all are rejected. The message names the config class and includes `hint`.
    """
    supported, errors = [], ""
    for case in cases:
        try:
            case.validate()
            supported.append(case)
        except mb.SettingError as error:
            errors += f"\n  {case.label}: {error}"
    if not supported:
        config_name = type(cases[0].configured.config).__name__
        raise mb.InputError(f"{config_name} rejects all test cases. {hint}{errors}")
    return supported
