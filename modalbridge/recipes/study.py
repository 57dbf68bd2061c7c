"""Studies: variations of recipes that are compared on the same seeds and evaluation episodes."""

from collections.abc import Mapping, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field, field_validator

from ..config.published import PublishedScore
from ..config.registry import Registry
from ..config.tables import parse_table
from ..utils.errors import SettingError, suggest_name
from .error_collector import ErrorCollector
from .files import Draft, find_recipe, read_draft
from .recipe import Recipe
from .slurm_config import SlurmConfig
from .top_level import CommonKeys, Table, validate_table_names
from .validation import validate_draft

MAX_STUDY_SEEDS = 10_000


class StudyTables(CommonKeys):
    """A modalbridge study."""

    variations: dict[str, Table] = Field(min_length=1, max_length=1000)
    published: list[PublishedScore] = Field(default=[])
    source: str = Field(default="published", description="Citation for the published scores.")

    _validate_names = field_validator("variations")(validate_table_names)


@dataclass(frozen=True)
class Study:
    """Validated recipe `variations` by name, and `published` scores from `source` to compare."""

    name: str
    variations: Mapping[str, Recipe]
    published: list[PublishedScore]
    source: str

    @classmethod
    def load(
        cls,
        study: str | Path,
        overrides: Mapping[str, Any] | None = None,
        *,
        registry: Registry | None = None,
    ) -> Study:
        """Load `study`, a TOML file or a bundled name, and validate every variation.

        `overrides` maps dotted recipe keys to values, and applies to all variations. `registry`
        defaults to the installed plugins.
        """
        path, registry = find_recipe(study), registry or Registry.installed()
        draft = read_draft(path)
        errors = ErrorCollector(draft)
        with errors.collect_at(fail_fast=True):
            tables = parse_table(StudyTables, draft.values)
            _check_size(len(tables.variations), (overrides or {}).get("seeds", tables.seeds))
        with errors.collect_at("slurm", fail_fast=True):
            parse_table(SlurmConfig, tables.slurm)
        variations = {}
        for name, table in tables.variations.items():
            with errors.collect_at("variations", name):
                recipe = _build_variation_draft(draft, name, table, tables)
                recipe.apply_overrides(overrides or {})
                variations[name] = validate_draft(Recipe, recipe, name, registry)
        errors.raise_if_any()
        _check_evaluation_settings(variations, errors)
        for index, entry in enumerate(tables.published):
            with errors.collect_at("published", str(index)):
                _check_published(entry, variations)
        errors.raise_if_any()
        return cls(path.stem, variations, tables.published, tables.source)


def load_recipe_or_study(name: str | Path, overrides: Mapping[str, Any]) -> Recipe | Study:
    """Load `name` with `overrides`: as a study if it has `variations`, otherwise as a recipe."""
    is_study = "variations" in read_draft(find_recipe(name)).values
    return Study.load(name, overrides) if is_study else Recipe.load(name, overrides)


def _check_size(variation_count: int, seeds: object) -> None:
    if isinstance(seeds, Sized) and (total := variation_count * len(seeds)) > MAX_STUDY_SEEDS:
        problem = f"{variation_count:,} variations x {len(seeds):,} seeds = {total:,} seeds to run"
        hint = f"the limit is {MAX_STUDY_SEEDS:,}. Split the study."
        raise SettingError("variations", f"{problem}, and {hint}")


def _build_variation_draft(study: Draft, name: str, table: Table, tables: StudyTables) -> Draft:
    overrides = dict(table)
    base = overrides.pop("recipe", None)
    if not isinstance(base, str):
        raise SettingError("recipe", 'must name the recipe to vary, as in recipe = "quick".')
    if "seeds" in overrides:
        raise SettingError("seeds", "all variations use the study's seeds. Set them at the top.")
    draft = read_draft(find_recipe(base, study.get_directory(("variations", name, "recipe"))))
    draft.merge(tables.model_dump(include={"threads", "slurm"}, exclude_none=True), study.name)
    for key, value in {**overrides, "seeds": tables.seeds}.items():
        directory = study.get_directory(("variations", name, key, "type"))
        draft.merge({key: value}, f"its own {key}", directory)
    return draft


def _check_evaluation_settings(variations: Mapping[str, Recipe], errors: ErrorCollector) -> None:
    first_in_world: dict[str, Recipe] = {}
    for name, recipe in variations.items():
        if not (recipe.chosen_agent and recipe.chosen_world):
            continue
        first = first_in_world.setdefault(recipe.world_name, recipe)
        for key in ("episodes", "discount"):
            actual, expected = (getattr(r.protocol.config, key) for r in (recipe, first))
            with errors.collect_at("variations", name, "protocol"):
                if actual != expected:
                    problem = f"{actual} here, but {expected} in {first.name}. Use the same value."
                    raise SettingError(key, problem)


def _check_published(entry: PublishedScore, variations: Mapping[str, Recipe]) -> None:
    if (recipe := variations.get(entry.variation)) is None:
        hint = suggest_name(entry.variation, variations)
        raise SettingError("variation", f"unknown name {entry.variation!r}. {hint}")
    if entry.score == "win_rate" and not 0 <= entry.mean <= 1:
        raise SettingError("mean", f"win rate {entry.mean} must be in [0, 1].")
    recipe.protocol.config.check_subset("test", entry.test, recipe.modalities)
