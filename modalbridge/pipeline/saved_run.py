"""Loads a finished run, without importing any plugin file that its recipe names."""

from dataclasses import dataclass
from pathlib import Path

from ..artifacts.results import Result
from ..artifacts.study_results import load_run
from ..config.registry import Registry
from ..inference.policy import Policy
from ..inference.policy_files import make_missing_policy_error
from ..recipes.files import Overrides, read_draft
from ..recipes.recipe import Recipe
from ..recipes.validation import validate_draft
from ..utils.errors import InputError

DEMO_DIRECTORY = Path(__file__).parents[1] / "demo"
"""Output directory of the pretrained run that is bundled with the package."""


@dataclass(frozen=True)
class SavedRun:
    """The result and recipe of a finished run that trained an agent."""

    result: Result
    recipe: Recipe

    @classmethod
    def open(
        cls, path: str | Path, overrides: Overrides | None = None, registry: Registry | None = None
    ) -> SavedRun:
        """Load the run directory `path`, applying the dotted-key `overrides` to its recipe.

        `registry` defaults to the installed plugins.
        """
        result = load_run(path)
        directory = result.folder
        if not (directory / "recipe.toml").is_file():
            raise InputError(f"{directory}/recipe.toml is missing. Restore it or rerun the recipe.")
        draft = read_draft(directory / "recipe.toml")
        if "agent" not in draft.values:
            raise make_missing_policy_error(directory)
        if isinstance(protocol := draft.values.get("protocol"), dict):
            protocol.setdefault("context", [])  # Only a run of format 1 lacks the key.
        draft.apply_overrides(overrides or {})
        recipe = validate_draft(Recipe, draft, directory.name, registry, import_files=False)
        return cls(result, recipe)

    @property
    def seeds(self) -> list[int]:
        """The finished seeds. Raises `InputError` if there are none."""
        seeds, directory = self.result.finished_seeds, self.result.folder
        if not seeds and self.result.rows:
            raise InputError(f"{directory} has scores but no policy. Pass the training run.")
        if not seeds:
            raise InputError(f"No seed has finished in {directory}. Run the recipe first.")
        return seeds

    def load_policy(self, seed: int) -> Policy:
        """Load the policy trained with `seed`. Raise `InputError` if that seed has not finished."""
        if seed not in self.seeds:
            raise InputError(f"{self.result.folder} has no seed {seed}. Choose from {self.seeds}.")
        directory = self.result.folder / f"seed-{seed}" / "policy"
        return Policy.load(directory, registry=self.recipe.registry)
