"""Collects a recipe's validation errors, each with its file and key, and explains unknown keys."""

from collections.abc import Iterator
from contextlib import contextmanager
from difflib import get_close_matches

from ..config.models import Config
from ..config.registry import KINDS, Registry
from ..config.tables import TableErrors, UnknownKeyError, find_plugin
from ..utils.errors import InputError, RecipeError, SettingError
from .files import Draft
from .sb3_keys import suggest_sb3_counterpart
from .top_level import SETTINGS_TABLES, RecipeTables, Table

_MIN_SIMILARITY = 0.8


class ErrorCollector:
    """Collects the errors in `draft`, so that one validation pass reports as many as possible.

    Pass `registry` if the draft is a recipe, to look up unknown keys in its other tables.
    """

    def __init__(self, draft: Draft, registry: Registry | None = None) -> None:
        self._draft, self._registry = draft, registry
        self._lines: list[str] = []

    @contextmanager
    def collect_at(self, *table: str, fail_fast: bool = False) -> Iterator[None]:
        """Record and suppress an `InputError` from the block, under the key path `table`.

        With `fail_fast`, call `raise_if_any` after the block, because later checks depend on it.
        """
        try:
            yield
        except SettingError as caught:
            for error in caught.errors if isinstance(caught, TableErrors) else [caught]:
                problem = error.problem
                if isinstance(error, UnknownKeyError):
                    problem = _explain_unknown_key(error, self._draft.values, self._registry)
                self._add_error((*table, *filter(None, error.key.split("."))), problem)
        except InputError as error:
            self._add_error(table, str(error).replace("\n", "\n  "))
        if fail_fast:
            self.raise_if_any()

    def _add_error(self, key: tuple[str, ...], problem: str) -> None:
        self._lines.append(f"{self._draft.get_origin(key)}: {'.'.join(key)}: {problem}")

    def raise_if_any(self) -> None:
        """Raise a `RecipeError` with one line per recorded error, if there are any."""
        if self._lines:
            raise RecipeError("\n".join(self._lines))


def _explain_unknown_key(error: UnknownKeyError, values: Table, registry: Registry | None) -> str:
    """Return the problem and hint for `error`, a key in the unvalidated tables `values`.

    `registry` resolves the recipe's plugins. It is None for a study, which has no plugin tables.
    """
    name = error.name.casefold()
    agent = _find_config(registry, "agent", values.get("agent")) if registry else None
    hint = suggest_sb3_counterpart(name, agent.model_fields if agent else None)
    # A table may have its own key with a Stable-Baselines3 name, written here in the wrong case.
    if hint and name not in error.valid_keys:
        return f"unknown key. {hint}"
    models = _get_table_models(values, registry) if registry else {}
    keys = {key for model in models.values() for key in model.model_fields} | {*error.valid_keys}
    matches = get_close_matches(name, sorted(keys), n=1, cutoff=_MIN_SIMILARITY)
    if not matches or matches[0] in error.valid_keys:
        return error.problem
    locations = [location for location, x in models.items() if matches[0] in x.model_fields]
    return f"{error.problem} Or did you mean {matches[0]!r}, {' or '.join(locations)}?"


def _find_config(registry: Registry, kind: str, table: object) -> type[Config] | None:
    try:
        return find_plugin(registry, kind, table, None).config if isinstance(table, dict) else None
    except SettingError:
        return None


def _get_table_models(values: Table, registry: Registry) -> dict[str, type[Config]]:
    """Map the location of each table of the unvalidated recipe `values` to its config class."""
    tables = [(kind, kind, values.get(kind)) for kind in KINDS if kind != "modality"]
    if isinstance(modalities := values.get("modalities"), dict):
        tables += [("modality", f"modalities.{name}", x) for name, x in modalities.items()]
    models = dict(SETTINGS_TABLES)
    for kind, name, table in tables:
        if isinstance(table, dict):
            models[name] = _find_config(registry, kind, table) or KINDS[kind].config
    return {"at the top of the file": RecipeTables} | {f"under [{k}]": v for k, v in models.items()}
