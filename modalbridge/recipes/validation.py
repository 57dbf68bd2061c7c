"""Validates a draft into a recipe: resolves each table's plugin and validates its config."""

from dataclasses import dataclass, replace
from typing import Any

from ..artifacts.weight_headers import EncoderHeader, PolicyHeader
from ..config.faults import FaultConfig
from ..config.models import ImitationConfig, ProtocolConfig
from ..config.references import ConfigSource
from ..config.registry import ConfiguredPlugin, Registry
from ..config.tables import parse_plugin_table, parse_table
from ..config.teacher import find_teacher_config
from ..utils.errors import InputError, SettingError
from ..utils.read_tracking import start_call_monitoring
from . import agent_reuse
from . import encoder_reuse as reuse
from .agent_reuse import SOURCE_CONFIGS
from .builders import open_logs
from .consistency import check_consistency
from .error_collector import ErrorCollector
from .files import Draft
from .model import RecipeModel
from .task_tables import parse_tasks
from .tasks import Suite
from .teacher_checks import check_teacher
from .top_level import SETTINGS_TABLES, RecipeTables, Table


def validate_draft[R: RecipeModel](
    cls: type[R], draft: Draft, name: str, registry: Registry | None, import_files: bool = True
) -> R:
    """Validate `draft` as a `cls` called `name`, or raise `RecipeError`.

    If `registry` is None, the installed plugins are used.

    Pass `import_files=False` for a saved run's recipe. It may then import only
    `registry.allowed_code`, and its reused encoder's files need not exist.
    """
    start_call_monitoring()  # Validation imports plugins and creates envs, which read files.
    registry = registry or Registry.installed()
    errors = ErrorCollector(draft, registry)
    with errors.collect_at(fail_fast=True):
        tables = parse_table(RecipeTables, draft.values)
    fields = tables.model_dump(include={"description", "device", "threads"})

    parser = _TableParser(draft, tables, registry, errors, import_files, fields)
    if "from" in tables.agent:  # The policy includes its encoder, so `encoder.from` is unused.
        parser.parse_continuation()
    elif "from" in tables.encoder:
        parser.parse_reuse()
    protocol = fields["protocol"] = parser.parse_plugin("protocol", tables.protocol)
    if protocol and parser.continued:
        with errors.collect_at("protocol", fail_fast=True):
            agent_reuse.check_encoder_use(protocol.config, parser.continued)
    tasks = parse_tasks(tables, registry, parser.get_source, errors)
    parser.parse_components(protocol.config if protocol else None)
    parser.parse_modalities()
    parser.parse_settings()
    errors.raise_if_any()

    recipe = cls(name, seeds=tuple(tables.seeds), registry=registry, **fields)
    if tasks:
        with errors.collect_at("tasks", fail_fast=True):
            suite = Suite.from_tasks(tasks, list(map(recipe.get_sensor_name, recipe.modalities)))
        recipe = replace(recipe, chosen_world=suite)
    recipe = _resolve_sensor_specs(recipe, parser.trained if recipe.encoder else None, errors)
    if parser.trained and recipe.encoder:
        with errors.collect_at("protocol", fail_fast=True):
            protocol = reuse.inherit_context(recipe.protocol, recipe.modalities, parser.trained)
        recipe = replace(recipe, protocol=protocol)
        with errors.collect_at("encoder", fail_fast=True):
            reuse.check_alignment(recipe, parser.trained)
    if parser.continued and recipe.agent_from:
        recipe = agent_reuse.match_source(recipe, parser.continued, errors)
    check_consistency(recipe, errors)
    if (recipe.chosen_world or recipe.clones_logs) and recipe.data.path and import_files:
        with errors.collect_at("data", "path", fail_fast=True):
            _check_logs(recipe)
    teacher = find_teacher_config(recipe.protocol.config)
    if teacher and import_files and (spec := recipe.world_spec):
        with errors.collect_at("protocol", "teacher", fail_fast=True):
            check_teacher(teacher, spec, recipe.seeds)
    return recipe if recipe.chosen_agent else replace(recipe, faults=[])


@dataclass
class _TableParser:
    """Parses `tables` into a recipe's `fields`, and records each invalid table in `errors`."""

    draft: Draft
    tables: RecipeTables
    registry: Registry
    errors: ErrorCollector
    import_files: bool
    fields: Table
    trained: EncoderHeader | None = None
    continued: PolicyHeader | None = None

    def get_source(self, *table: str) -> ConfigSource:
        """Return the validation context of the table at the key path `table`."""
        allowed = None if self.import_files else self.registry.allowed_code
        return ConfigSource(
            lambda key: self.draft.get_directory((*table, *key.split("."))), allowed
        )

    def parse_plugin(self, kind: str, table: Table, *key: str) -> ConfiguredPlugin[Any] | None:
        """Parse the `kind` plugin's `table` at `key` (by default `kind`). None if it is invalid."""
        key = key or (kind,)
        with self.errors.collect_at(*key):
            arguments = self.registry, kind, table, self.get_source(*key)
            if (policy := self.continued) and (kind,) == key == ("agent",):
                return agent_reuse.parse_agent_table(policy.agent, self.registry, *arguments[2:])
            if policy and kind in ("encoder", "modality", "memory"):
                tables = {"encoder": policy.encoder, "memory": policy.memory}
                saved = tables.get(kind) if kind in tables else policy.modalities.get(key[-1])
                # Without an encoder, a recipe may describe modalities that the policy never read.
                if saved or policy.encoder or kind == "memory":
                    return reuse.parse_pretrained_table(saved, *arguments, "agent.from")
            if (trained := self.trained) and kind in ("encoder", "modality"):
                saved = trained.encoder if kind == "encoder" else trained.modalities.get(key[-1])
                return reuse.parse_pretrained_table(saved, *arguments)
            return parse_plugin_table(*arguments)
        return None

    def parse_reuse(self) -> None:
        """Parse `encoder.from`, and read the pretrained encoder's header into `trained`."""
        directory = self.fields["encoder_from"] = self._parse_source_directory("encoder")
        if self.import_files:
            with self.errors.collect_at("encoder", "from", fail_fast=True):
                self.trained = reuse.read_pretrained_header(directory, self.tables.seeds)

    def parse_continuation(self) -> None:
        """Parse `agent.from`, and read its policy's header into `continued`."""
        directory = self.fields["agent_from"] = self._parse_source_directory("agent")
        if self.import_files:
            with self.errors.collect_at("agent", "from", fail_fast=True):
                self.continued = agent_reuse.read_source_header(directory, self.tables.seeds)

    def _parse_source_directory(self, kind: str) -> str:
        with self.errors.collect_at(kind, fail_fast=True):
            source = ConfigSource(lambda _: self.draft.get_directory((kind, "from")))
            table = {"from": getattr(self.tables, kind)["from"]}
            directory = parse_table(reuse.ReuseConfig, table, source=source).directory
        return directory

    def parse_components(self, protocol: ProtocolConfig | None) -> None:
        """Parse the tables that select one plugin each, and keep those that `protocol` uses."""
        tables, fields, policy = self.tables, self.fields, self.continued
        uses_encoder = protocol and protocol.uses_encoder
        uses_agent = protocol and protocol.uses_agent
        if protocol and uses_encoder is None:
            uses_encoder = bool(policy.encoder if policy else tables.encoder)
        needs_memory = protocol and protocol.needs_memory
        needs_world = uses_agent or needs_memory or (protocol and "path" not in tables.data)
        if isinstance(protocol, ImitationConfig):
            needs_world = False
            with self.errors.collect_at("data", "path"):
                if "path" not in tables.data:
                    raise InputError("missing. Pass the logs, as in --set data.path=DIRECTORY.")
        world = {} if tables.tasks else tables.world  # With tasks, it only holds their defaults.
        needs_agent = uses_agent and not (
            protocol and protocol.student_table and not protocol.trains_agent
        )
        for kind, key, table, required, used in [
            ("world", "chosen_world", world, needs_world and not tables.tasks, True),
            ("reader", "reader", tables.reader, False, "path" in tables.data),
            ("agent", "chosen_agent", tables.agent, needs_agent, uses_agent),
            ("encoder", "encoder", tables.encoder, uses_encoder, uses_encoder),
            ("memory", "memory", tables.memory, needs_memory, uses_agent or needs_memory),
        ]:
            is_inherited = kind == "memory" and policy and policy.memory
            settings = {k: x for k, x in table.items() if k != "from" or kind not in SOURCE_CONFIGS}
            plugin = (
                self.parse_plugin(kind, settings) if required or settings or is_inherited else None
            )
            fields[key] = plugin if used else None
        if not uses_encoder:
            fields["encoder_from"] = None
        if not uses_agent:
            fields["agent_from"] = None
        if protocol and (student := protocol.student_table):
            self._parse_student(dict(student), protocol.trains_agent)

    def _parse_student(self, table: Table, has_teacher_agent: bool) -> None:
        """Parse the student's `table`. It replaces an `[agent]` that is not the teacher."""
        if not has_teacher_agent and self.tables.agent.get("type") == table["type"]:
            table = {k: x for k, x in self.tables.agent.items() if k != "from"} | table
        self.fields["chosen_student"] = self.parse_plugin("agent", table, "protocol", "student")
        if not has_teacher_agent:
            self.fields["chosen_agent"] = self.fields["chosen_student"]

    def parse_modalities(self) -> None:
        """Parse `[modalities]`, including those inherited from a pretrained encoder."""
        tables = self.tables.modalities
        trained = self.trained or self.continued
        names = sorted({*tables, *(trained.modalities if trained else ())})
        with self.errors.collect_at("modalities"):
            if not names:
                raise SettingError("", "missing. Add a table such as [modalities.image].")
        plugins = self.fields["modalities"] = {}
        for name in names:
            plugins[name] = self.parse_plugin("modality", tables.get(name, {}), "modalities", name)

    def parse_settings(self) -> None:
        """Parse the tables without a plugin: `SETTINGS_TABLES` and `[[faults]]`."""
        for name, model in SETTINGS_TABLES.items():
            with self.errors.collect_at(name):
                table = getattr(self.tables, name)
                self.fields[name] = parse_table(model, table, source=self.get_source(name))
        self.fields["faults"] = []
        for index, table in enumerate(self.tables.faults):
            with self.errors.collect_at("faults", str(index)):
                self.fields["faults"].append(parse_table(FaultConfig, table))


def _check_logs(recipe: RecipeModel) -> None:
    logs = open_logs(recipe)
    if recipe.clones_logs and all(logs.get_metadata(x, "actions") is None for x in logs.recordings):
        raise InputError(
            "imitation needs actions, but no array is loaded as 'actions'. Log them under that "
            "name or select them in [reader], and keep data.actions = true."
        )
    if recipe.agent_memory and recipe.protocol.config.pretrains_memory and not logs.has_actions:
        raise InputError(
            "memory pretraining needs actions, but 'actions' is not loaded from every file. "
            "Log them and set data.actions = true, or only train the memory jointly."
        )


def _resolve_sensor_specs[R: RecipeModel](
    recipe: R, trained: EncoderHeader | None, errors: ErrorCollector
) -> R:
    with errors.collect_at("encoder", fail_fast=True):
        if recipe.encoder_from and not (recipe.chosen_agent or recipe.memory):
            raise SettingError("from", "this protocol would have nothing left to train. Remove it.")
    key = ["world"] if recipe.chosen_world else ["data", "path"]
    with errors.collect_at(*key, fail_fast=True):
        sensors = dict(spec.sensors) if (spec := recipe.world_spec) else open_logs(recipe).specs
    if trained:
        for name in sorted(set(map(recipe.get_sensor_name, recipe.modalities))):
            with errors.collect_at("encoder"):
                sensors[name] = reuse.match_sensor_spec(name, trained.sensors[name], sensors)
        errors.raise_if_any()
    return replace(recipe, sensors=sensors)
