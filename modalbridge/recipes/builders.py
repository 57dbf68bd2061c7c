"""Instantiates a recipe's data sources: its modalities and its logged dataset."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from ..config.models import ModalityConfig
from ..config.registry import ConfiguredPlugin
from ..config.specs import SensorSpec
from .model import RecipeModel

if TYPE_CHECKING:
    from ..data.logs.dataset import LogDataset


@dataclass(frozen=True)
class ModalityInputs:
    """Configured modality `plugins` by name, and the specs of the `sensors` that they read."""

    plugins: Mapping[str, ConfiguredPlugin[ModalityConfig]]
    sensors: dict[str, SensorSpec]

    @classmethod
    def from_recipe(cls, recipe: RecipeModel, names: Collection[str]) -> Self:
        """Select the modalities `names` of `recipe`."""
        plugins = {name: recipe.modalities[name] for name in names}
        return cls(plugins, recipe.get_sensor_specs(names))

    def build(self) -> dict[str, Any]:
        """Instantiate each modality for its sliced sensor spec, in eval mode for `features`."""
        modalities = {}
        for name, plugin in self.plugins.items():
            sensor = self.sensors[plugin.config.sensor_name(name)]
            modalities[name] = plugin.build(plugin.config.part_of(sensor)).eval()
        return modalities


def build_modalities(recipe: RecipeModel, names: Collection[str]) -> dict[str, Any]:
    """Instantiate the modalities `names` of `recipe`, each for its sliced sensor spec."""
    return ModalityInputs.from_recipe(recipe, names).build()


def open_logs(recipe: RecipeModel) -> LogDataset:
    """Read the current headers of `recipe.data.path`, and validate them against any world."""
    from ..data.logs.dataset import LogDataset  # noqa: PLC0415 (only logs need NumPy)

    sensors = set(map(recipe.get_sensor_name, recipe.used_modalities))
    declared = recipe.sensors if recipe.chosen_world else None
    return LogDataset(recipe.data, sensors, declared, recipe.readers)
