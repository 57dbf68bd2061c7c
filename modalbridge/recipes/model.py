"""The data model of a validated recipe, with plugins resolved and defaults filled in."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

import tomli_w

from ..config import models
from ..config.faults import FallbackConfig, Fault, FaultConfig
from ..config.references import format_path
from ..config.registry import ConfiguredPlugin, Registry
from ..config.required_inputs import RequiredInputs
from ..config.specs import DiscreteActions, SensorSpec, WorldSpec
from ..utils.errors import InputError, SettingError
from .slurm_config import SlurmConfig
from .tasks import Suite, Task
from .top_level import Table


@dataclass(frozen=True)
class RecipeModel:
    """The fields and methods of a validated recipe.

    `Recipe` adds the constructors that validate one. A subclass avoids an import cycle.

    `sensors` has the specs that modalities are built for. They come from a reused encoder, or else
    from the world, or else from the logged dataset.
    """

    name: str = field(compare=False)
    description: str
    seeds: tuple[int, ...]
    chosen_world: ConfiguredPlugin[models.WorldConfig] | None
    modalities: Mapping[str, ConfiguredPlugin[models.ModalityConfig]]
    data: models.DataConfig
    encoder: ConfiguredPlugin[models.EncoderConfig] | None
    chosen_agent: ConfiguredPlugin[models.AgentConfig] | None
    protocol: ConfiguredPlugin[models.ProtocolConfig]
    fallback: FallbackConfig
    faults: Sequence[FaultConfig]
    registry: Registry = field(compare=False, repr=False)
    encoder_from: str | None = None
    agent_from: str | None = None
    memory: ConfiguredPlugin[models.MemoryConfig] | None = None
    reader: ConfiguredPlugin[models.ReaderConfig] | None = None
    chosen_student: ConfiguredPlugin[models.StudentConfig] | None = None
    sensors: Mapping[str, SensorSpec] = field(default_factory=dict, compare=False, repr=False)
    device: str = "auto"
    threads: int | None = field(default=None, compare=False)
    slurm: SlurmConfig = field(default_factory=SlurmConfig, compare=False, repr=False)

    @property
    def world(self) -> ConfiguredPlugin[models.WorldConfig]:
        """The configured world. Raises `InputError` if the recipe has none."""
        if self.chosen_world is None:
            raise InputError(f"{self.name} has no [world], which this operation requires. Add one.")
        return self.chosen_world

    @property
    def agent(self) -> ConfiguredPlugin[models.AgentConfig]:
        """The configured agent. Raises `InputError` if the protocol uses none."""
        if self.chosen_agent is None:
            raise InputError(f"The protocol of {self.name} uses no agent. Choose one that does.")
        return self.chosen_agent

    @property
    def has_student(self) -> bool:
        """Whether the saved policy's agent learns from action labels."""
        agent = self.chosen_student or self.chosen_agent
        return agent is not None and isinstance(agent.config, models.StudentConfig)

    @property
    def student(self) -> ConfiguredPlugin[models.StudentConfig]:
        """The agent that learns from action labels. Raises `InputError` if there is none."""
        if not self.has_student:
            raise InputError(f"The protocol of {self.name} trains no student.")
        return cast("ConfiguredPlugin[models.StudentConfig]", self.chosen_student or self.agent)

    @property
    def agent_memory(self) -> ConfiguredPlugin[models.MemoryConfig] | None:
        """The memory of `agent`. A teacher has none if `memory` cannot be pretrained."""
        is_teacher = self.chosen_student and self.protocol.config.trains_agent
        return (
            None
            if is_teacher and self.memory and not self.memory.config.has_losses
            else self.memory
        )

    @property
    def tasks(self) -> Mapping[str, Task]:
        """The tasks by name. Without `[tasks]`, the world is the only task."""
        if isinstance(self.world, Suite):
            return self.world.tasks
        return {self.world_name: Task(self.world, None)}

    @property
    def world_name(self) -> str:
        """The world's name in results: its config's label, or else its plugin's name."""
        return self.world.config.label or self.world.plugin.name

    @property
    def world_spec(self) -> WorldSpec | None:
        """The world's sensor and action specs, or None if the recipe has no world."""
        return self.chosen_world.config.resolve_spec() if self.chosen_world else None

    @property
    def sensor_spec(self) -> WorldSpec:
        """`world_spec`, or else the logged sensors with a placeholder action."""
        return self.world_spec or WorldSpec(
            sensors=dict(self.sensors), actions=DiscreteActions(count=1)
        )

    @property
    def action_repeat(self) -> int:
        """The env steps per agent step, which is 1 without a world."""
        return self.world.config.action_repeat if self.chosen_world else 1

    @property
    def clones_logs(self) -> bool:
        """Whether `[agent]` learns the actions in `data.path`."""
        return isinstance(self.protocol.config, models.ImitationConfig)

    @property
    def readers(self) -> list[ConfiguredPlugin[models.ReaderConfig]]:
        """The candidate readers of `data.path`: `[reader]`, or else those in the registry."""
        return [self.reader] if self.reader else self.registry.configure_readers()

    def list_configured_plugins(self) -> list[ConfiguredPlugin[models.Config]]:
        """Return the recipe's configured plugins in pipeline order, from world to protocol."""
        parts = [*self.modalities.values(), self.encoder, self.memory, self.chosen_agent]
        parts += [self.chosen_student] if self.protocol.config.trains_agent else []
        return [
            plugin for plugin in [self.chosen_world, self.reader, *parts, self.protocol] if plugin
        ]

    def get_sensor_specs(self, modalities: Iterable[str]) -> dict[str, SensorSpec]:
        """Return the spec of each sensor that the named `modalities` read, by sensor name."""
        return {name: self.sensors[name] for name in sorted(map(self.get_sensor_name, modalities))}

    def get_sliced_spec(self, modality: str) -> SensorSpec:
        """Return the spec of the sensor that `modality` reads, after its `slice`."""
        sensor = self.sensors[self.get_sensor_name(modality)]
        return self.modalities[modality].config.part_of(sensor)

    def get_sensor_name(self, modality: str) -> str:
        """Return the name of the sensor that `modality` reads."""
        return self.modalities[modality].config.sensor_name(modality)

    @property
    def method(self) -> str:
        """The names of the encoder, memory and agent plugins, joined as in "avae+dqn"."""
        parts = self.encoder, self.memory, self.chosen_student or self.chosen_agent
        return "+".join(part.plugin.name for part in parts if part)

    @property
    def worker_threads(self) -> int:
        """Torch threads per worker. It affects rounding, so it must not depend on the host."""
        return self.threads or 1

    @property
    def used_modalities(self) -> list[str]:
        """The sorted names of the modalities that any stage reads."""
        return sorted(self.modalities if self.encoder else self.protocol.config.train)

    @property
    def policy_modalities(self) -> list[str]:
        """The sorted names of the modalities that the policy accepts."""
        if not self.has_student:
            return self.used_modalities
        config = self.protocol.config
        names = {name for test in config.get_test_sets(self.modalities) for name in test}
        return sorted(names | set(config.train if self.clones_logs else ()) or self.modalities)

    @property
    def context(self) -> list[str]:
        """The sorted names of the modalities that bypass the encoder. Empty without one."""
        return self.protocol.config.resolve_context(self.modalities) if self.encoder else []

    @property
    def required_inputs(self) -> RequiredInputs:
        """The sets of modalities on which the policy can act."""
        if not self.encoder:
            return RequiredInputs(self.policy_modalities)
        return RequiredInputs(self.context, sorted(self.modalities.keys() - self.context))

    def check_test(self, key: str, test: list[str]) -> None:
        """Raise `SettingError` at `key` if the policy cannot run on the modalities in `test`."""
        self.protocol.config.check_subset(key, test, self.modalities)
        if self.has_student and (unknown := sorted(set(test) - set(self.policy_modalities))):
            problem = f"the student learns only {self.policy_modalities}, and not {unknown}."
            raise SettingError(key, f"{problem} To train it on those, add them to protocol.test.")
        if not self.encoder and sorted(test) != self.policy_modalities:
            raise SettingError(key, f"with no shared latent, it must be {self.policy_modalities}.")
        if not self.required_inputs.is_met_by(test) and self.fallback.safe_action is None:
            problem = f"the policy requires {self.required_inputs}, so it cannot act on {test}."
            hint = "Add modalities, change protocol.context, or declare fallback.safe_action."
            raise SettingError(key, f"{problem} {hint}")

    def expand_faults(self, table: FaultConfig) -> list[Fault]:
        """Validate the `[[faults]]` `table`, and return one `Fault` per sensor and severity."""
        sensors, test = self.sensor_spec.sensors, table.test or self.policy_modalities
        self.check_test("test", test)
        return table.expand_cases({name: sensors[name] for name in map(self.get_sensor_name, test)})

    def list_unaffected_modalities(self, test: Iterable[str], fault: Fault) -> list[str]:
        """Return the modalities in `test` that the policy can still use during `fault`."""
        spec, plugins = self.sensor_spec, self.modalities
        usable = [x for x in test if not fault.affects_modality(spec, x, plugins[x].config)]
        return usable if self.required_inputs.is_met_by(usable) else []

    def to_dict(self, folder: Path | None = None) -> Table:
        """Serialize to nested tables, with paths relative to `folder`.

        `threads` and `[slurm]` are omitted, so that resource settings do not change run identity.
        """
        reuse = {"from": format_path(self.encoder_from, folder)} if self.encoder_from else {}
        source = {"from": format_path(self.agent_from, folder)} if self.agent_from else {}
        world = {"world": self.world.to_table(folder)} if self.chosen_world else {}
        if isinstance(self.chosen_world, Suite):
            world = self.chosen_world.to_tables(folder)
        return {
            "description": self.description,
            "seeds": list(self.seeds),
            "device": self.device,
            **world,
            "modalities": {name: item.to_table(folder) for name, item in self.modalities.items()},
            "data": self.data.model_dump(exclude_none=True, context={"directory": folder}),
            **({"reader": self.reader.to_table(folder)} if self.reader else {}),
            **({"encoder": reuse | self.encoder.to_table(folder)} if self.encoder else {}),
            **({"memory": self.memory.to_table(folder)} if self.memory else {}),
            **({"agent": source | self.agent.to_table(folder)} if self.chosen_agent else {}),
            "protocol": self.protocol.to_table(folder),
            "fallback": self.fallback.model_dump(exclude_none=True),
            "faults": [fault.model_dump(exclude_none=True) for fault in self.faults],
        }

    def to_toml(self, folder: Path | None = None) -> str:
        """Serialize to TOML, with paths relative to the directory `folder`."""
        return tomli_w.dumps(self.to_dict(folder))
