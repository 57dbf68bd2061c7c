"""The public `Recipe`: a validated recipe, and the constructors that validate one."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from ..config.registry import Registry
from ..utils.errors import RecipeError
from .files import Draft, find_recipe, read_draft
from .model import RecipeModel
from .validation import validate_draft


class Recipe(RecipeModel):
    """A validated recipe, with every plugin resolved and every default filled in."""

    @classmethod
    def load(
        cls,
        recipe: str | Path,
        overrides: Mapping[str, Any] | None = None,
        *,
        registry: Registry | None = None,
    ) -> Self:
        """Load and validate `recipe`: a TOML file, or the name of a bundled recipe.

        Args:
            overrides: Values by dotted key, such as `{"agent.steps": 50_000}`.
            registry: The available plugins. Default: those installed.

        Raises:
            RecipeError: If the recipe cannot be read or is invalid.
        """
        path = find_recipe(recipe)
        draft = read_draft(path)
        if "variations" in draft.values:
            raise RecipeError(f"{path} is a study, not a recipe. Load it with mb.Study.load.")
        draft.apply_overrides(overrides or {})
        return validate_draft(cls, draft, path.stem, registry)

    @classmethod
    def from_dict(
        cls, values: Mapping[str, Any], *, name: str = "recipe", registry: Registry | None = None
    ) -> Self:
        """Validate the nested tables `values` as a recipe called `name`. See `load`."""
        draft = Draft(name)
        draft.merge(values, name)
        return validate_draft(cls, draft, name, registry)
