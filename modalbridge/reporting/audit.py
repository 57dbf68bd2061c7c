"""The sensor audit as a table and as sentences."""

from collections.abc import Mapping

from ..artifacts.audit import AuditSummary, Effect
from ..artifacts.results import Result
from ..artifacts.scores import CONFIDENCE, Score
from ..utils.text import join_names, pluralize
from .text_table import TextTable, build_run_table, format_modalities

_HEADINGS = [
    *("run", "world", "tested on", "score", "sensor"),
    *("intact", "removed", "drop", "swapped", "drop", "role"),
]


def build_audit_table(runs: Mapping[str, Result]) -> TextTable:
    """Build a row per audited set and modality of `runs`."""
    rows = []
    for label, run in runs.items():
        for audit in run.summarize_audit():
            score = audit.score
            for name, role in audit.roles.items():
                removed = _format_effect(audit.removed.get(name), score, "required")
                if name in audit.required and name in audit.removed:
                    removed[0] += " (safe action)"
                labels = [label, audit.world, format_modalities(audit.test), score.short_name, name]
                swapped = _format_effect(audit.swapped.get(name), score, "-")
                rows.append([*labels, score.format_value(audit.intact), *removed, *swapped, role])
    title = (
        "Sensor audit: scores with a sensor removed, or swapped for another episode's, and the "
        f"{CONFIDENCE:.0%} interval of each drop"
    )
    return build_run_table(title, _HEADINGS, rows, _HEADINGS.index("intact"), len(runs))


def _format_effect(effect: Effect | None, score: Score, missing_text: str) -> list[str]:
    if effect is None:
        return [missing_text, "-"]
    mean, low, high = map(score.format_value, (effect.mean, effect.low, effect.high))
    return [mean, f"{low} to {high}"]


def describe_audit(run: Result) -> list[str]:
    """Return a paragraph per audited set of `run`, on the role of each of its modalities."""
    audits = run.summarize_audit()
    is_suite = len({audit.world for audit in audits}) > 1
    return [
        f"Sensor audit on {format_modalities(audit.test)}{f' in {audit.world}' * is_suite}: "
        f"{'; '.join(_list_clauses(audit))}."
        for audit in audits
    ]


def _list_clauses(audit: AuditSummary) -> list[str]:
    episodes = pluralize(audit.episodes, "episode")
    inconclusive = f"with {episodes}, there are too few to tell whether the policy needs {{}}"
    if audit.constant.drop <= 0:
        inconclusive = "the policy does not beat a constant action, so the role of {} is unclear"
    templates = {
        "needed": "the policy needs {}",
        "redundant": "{} {be} redundant, since the other sensors cover {pronoun}",
        "ignored": "the policy ignores {}",
        "removable": "the policy can do without {choice}, though it may use {pronoun}",
        "untested": "{} could not be swapped, as when all episodes have the same observations",
        "inconclusive": inconclusive,
    }
    clauses, roles = [], audit.roles
    for role, template in templates.items():
        if names := [name for name in audit.test if roles[name] == role]:
            be, pronoun = ("is", "it") if len(names) == 1 else ("are each", "any one of them")
            choice = " or ".join(names)
            clauses.append(
                template.format(join_names(names), be=be, pronoun=pronoun, choice=choice)
            )
            required = [name for name in names if name in audit.required]
            if role == "ignored" and required:
                clauses[-1] += f", but cannot act without {join_names(required)}"
    return clauses
