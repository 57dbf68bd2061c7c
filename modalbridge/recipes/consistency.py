"""Cross-table validation of a recipe whose tables are individually valid."""

from typing import Any

from ..config.faults import FaultConfig
from ..config.models import EncoderConfig, MemoryConfig, StudentConfig
from ..config.registry import ConfiguredPlugin
from ..config.specs import check_action_count
from ..utils.errors import SettingError, suggest_name
from .error_collector import ErrorCollector
from .model import RecipeModel


def check_consistency(recipe: RecipeModel, errors: ErrorCollector) -> None:
    """Raise `RecipeError`, through `errors`, if the tables of `recipe` are incompatible."""
    spec = recipe.world_spec
    with errors.collect_at("world", fail_fast=True):
        if spec:
            check_action_count(spec.actions)
    for name in recipe.modalities:
        with errors.collect_at("modalities", name):
            _check_modality(recipe, name)
    with errors.collect_at("data"):
        if spec and not recipe.data.path:
            recipe.data.resolve_probe_sensor(spec)
    if recipe.chosen_student:
        with errors.collect_at("protocol", "student", fail_fast=True):
            _check_agent(recipe, recipe.chosen_student, uses_rewards=False)
    if recipe.chosen_agent:
        with errors.collect_at("agent"):
            _check_agent(recipe, recipe.agent, recipe.protocol.config.trains_agent)
    with errors.collect_at("protocol", fail_fast=True):
        recipe.protocol.config.check(recipe.modalities)
        _check_context(recipe)
    with errors.collect_at("encoder"):
        if recipe.encoder is not None and not (recipe.encoder_from or recipe.agent_from):
            _check_encoder(recipe, recipe.encoder.config)
    if recipe.memory:
        with errors.collect_at("memory"):
            _check_memory(recipe, recipe.memory.config)
        with errors.collect_at("agent"):
            _check_joint_training(recipe)
    with errors.collect_at("protocol", fail_fast=True):
        recipe.protocol.config.check_recipe(recipe)
    if not recipe.chosen_agent:
        return
    with errors.collect_at("fallback"):
        if spec:  # Otherwise the actions are known only after the logs are read.
            recipe.fallback.check(recipe.policy_modalities, spec)
    for index, table in enumerate(recipe.faults):
        with errors.collect_at("faults", str(index)):
            _check_fault(recipe, table)
    errors.raise_if_any()


def _check_modality(recipe: RecipeModel, name: str) -> None:
    sensor, config = recipe.get_sensor_name(name), recipe.modalities[name].config
    if sensor not in recipe.sensors:
        hint = suggest_name(sensor, recipe.sensors)
        raise SettingError("sensor", f"{recipe.world_name} has no sensor {sensor!r}. {hint}")
    config.check(recipe.get_sliced_spec(name))
    if recipe.encoder_from and (spec := recipe.world_spec):
        config.check(config.part_of(spec.sensors[sensor]))
    is_raw_input = recipe.encoder is None and name in recipe.protocol.config.train
    if is_raw_input and (key := config.find_batch_norm_key()):
        raise SettingError(
            key,
            "target networks and evaluation use running statistics, which differ from the batch "
            "statistics that an agent trains on. Remove this key.",
        )


def _check_agent(recipe: RecipeModel, agent: ConfiguredPlugin[Any], uses_rewards: bool) -> None:
    config = agent.config
    if isinstance(config, StudentConfig) == uses_rewards:
        agents = recipe.registry.list_plugins("agent")
        names = [x.name for x in agents if issubclass(x.config, StudentConfig) != uses_rewards]
        source = "rewards" if uses_rewards else "action labels"
        problem = f"this protocol trains the agent on {source}, which {agent.plugin.name}"
        raise SettingError("type", f"{problem} cannot learn from. Use {', '.join(names)}.")
    if isinstance(config, StudentConfig) and config.chunk > 1 and not recipe.clones_logs:
        raise SettingError("chunk", "only logs have the later actions of a chunk. Remove this key.")
    if spec := recipe.world_spec:
        config.check(spec.actions)
    if uses_rewards and (task_count := len(recipe.tasks)) > config.worlds:
        raise SettingError("worlds", f"use at least {task_count}, one per task.")


def _check_context(recipe: RecipeModel) -> None:
    protocol, context = recipe.protocol.config, recipe.context
    if not context:
        return
    protocol.check_subset("context", context, recipe.modalities)
    if not recipe.required_inputs.any_of:
        raise SettingError("context", "lists all modalities. Leave one for the latent.")
    if protocol.train and not recipe.required_inputs.is_met_by(protocol.train):
        problem = f"must have all of the context {context}, and another modality for the latent."
        raise SettingError("train", f"{problem} Add modalities, or change protocol.context.")
    for test in protocol.get_test_sets(recipe.modalities):
        recipe.check_test("test", test)


def _check_encoder(recipe: RecipeModel, encoder: EncoderConfig) -> None:
    try:
        encoder.check(recipe.required_inputs.any_of)
    except SettingError as error:
        if not recipe.context:
            raise
        hint = f"The context {recipe.context} bypasses the encoder; see protocol.context."
        raise SettingError(error.key, f"{error.problem} {hint}") from None


def _check_memory(recipe: RecipeModel, memory: MemoryConfig) -> None:
    protocol = recipe.protocol.config
    sensors = {name: recipe.get_sliced_spec(name) for name in protocol.train if not recipe.encoder}
    if spec := recipe.world_spec:
        memory.check(sensors, spec.actions)
    if not recipe.agent_memory:
        return
    if protocol.pretrains_memory and not (memory.has_losses or recipe.agent_from):
        raise SettingError(
            "type",
            "this memory has no loss of its own, so it cannot be pretrained. Choose one with "
            "an auxiliary loss, or a protocol that only trains it jointly with the agent.",
        )
    window = memory.length
    if protocol.trains_jointly and (agent_window := recipe.agent.config.window):
        window = min(agent_window, window) if protocol.pretrains_memory else agent_window
    if memory.reach >= window:
        problem = f"the memory predicts {memory.reach} agent step(s) ahead from windows of {window}"
        hint = "Lower its horizon, or increase memory.length or the agent's sequence length."
        raise SettingError("", f"{problem}. {hint}")
    env_steps = memory.length * recipe.action_repeat
    if protocol.pretrains_memory and not recipe.data.path and 2 * env_steps > recipe.data.pairs:
        raise SettingError("length", f"a window needs data.pairs >= {2 * env_steps:,}. Raise it.")


def _check_joint_training(recipe: RecipeModel) -> None:
    if recipe.protocol.config.trains_jointly and not recipe.agent.config.trains_jointly:
        agents = recipe.registry.list_plugins("agent")
        names = [x.name for x in agents if x.config.trains_jointly]  # type: ignore[attr-defined]
        problem = "this agent does not backpropagate into a memory, so it cannot train jointly."
        hint = f"Use one that does ({', '.join(names)}), or a protocol that freezes the memory."
        raise SettingError("type", f"{problem} {hint}")


def _check_fault(recipe: RecipeModel, table: FaultConfig) -> None:
    if recipe.chosen_world and len(recipe.tasks) > 1:
        raise SettingError("", "fault injection needs a single task. Select one with only_tasks.")
    for fault in recipe.expand_faults(table):
        usable = recipe.list_unaffected_modalities(table.test or recipe.policy_modalities, fault)
        if not usable and recipe.fallback.safe_action is None and fault.kind != "noisy":
            problem = f"with {fault.sensor} {fault.kind}, the policy may have no usable input."
            hint = "Add another modality to `test`, or declare fallback.safe_action."
            raise SettingError("kind", f"{problem} {hint}")
