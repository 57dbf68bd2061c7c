"""Policy and encoder serialization: one safetensors file, with the configs in its header."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, cast

from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from ..artifacts import weight_headers as headers
from ..artifacts.weight_headers import EncoderHeader, PolicyHeader, make_corrupt_file_error
from ..config.faults import FallbackConfig
from ..config.registry import ConfiguredPlugin, Registry
from ..config.specs import ActionSpec, SensorSpec, WorldSpec, check_action_count
from ..config.tables import parse_saved_table
from ..interfaces.agent import Agent
from ..interfaces.inputs import Inputs
from ..interfaces.memory import Memory
from ..nn.layers import use_torch_seed
from ..nn.parameter_count import MAX_WEIGHTS, count_weights
from ..utils.errors import InputError, SettingError
from ..utils.formats import WEIGHTS_FORMAT
from .checksum import compute_checksum
from .controller import Controller
from .observation_pipeline import ObservationPipeline, RawSenses
from .perception import Perception
from .source_hashes import hash_plugin_sources, warn_if_sources_changed

POLICY_FILENAME = Path(headers.POLICY_FILE).name


def copy_state_dict(module: nn.Module) -> dict[str, Tensor]:
    """Return a copy of the state dict: safetensors rejects shared or non-contiguous tensors."""
    return {name: tensor.contiguous().clone() for name, tensor in module.state_dict().items()}


def dump_policy(controller: Controller, agent: Agent, spec: WorldSpec, registry: Registry) -> bytes:
    """Serialize the weights of `controller` and the configs that rebuild the policy."""
    memory = controller.memory
    header = PolicyHeader(
        **_describe_pipeline(controller.perception, registry),
        world=spec,
        action_repeat=controller.action_repeat,
        memory=None if memory is None else _to_table(registry, "memory", memory),
        agent=_to_table(registry, "agent", agent),
        fallback=controller.fallback,
        anchors=getattr(controller.perception, "anchors", []),
        private=getattr(controller.perception, "private", []),
        ignored=controller.perception.ignored,
    )
    return _serialize_module("policy", header, controller, registry)


def dump_encoder(perception: Perception, registry: Registry) -> bytes:
    """Serialize the weights of `perception` and the configs that rebuild it."""
    header = EncoderHeader(**_describe_pipeline(perception, registry))
    return _serialize_module("encoder", header, perception, registry)


def _describe_pipeline(pipeline: ObservationPipeline, registry: Registry) -> dict[str, Any]:
    modalities = {k: _to_table(registry, "modality", v) for k, v in pipeline.modalities.items()}
    if not isinstance(pipeline, Perception):
        return {"modalities": modalities, "encoder": None}
    return {
        "modalities": modalities,
        "encoder": _to_table(registry, "encoder", pipeline.encoder),
        "context": pipeline.context,
        "unencoded": pipeline.unencoded.names,
        "sensors": pipeline.sensor_specs,
        "ranges": pipeline.ranges,
        "check": pipeline.check,
        "is_aligned": pipeline.is_aligned,
    }


def _serialize_module(
    kind: str, header: EncoderHeader, module: nn.Module, registry: Registry
) -> bytes:
    text, weights = header.model_dump_json(), copy_state_dict(module)
    checksum = compute_checksum(text, weights)
    metadata = {"format": str(WEIGHTS_FORMAT), kind: text, "sha256": checksum}
    return save(weights, metadata | hash_plugin_sources(header, registry))


def read_policy(
    directory: Path, registry: Registry
) -> tuple[ObservationPipeline, Agent, WorldSpec, int, FallbackConfig, Memory | None]:
    """Load the policy file in `directory`, and return the arguments of `Policy`."""
    path = directory / POLICY_FILENAME
    if not path.is_file():
        if any((x / headers.ENCODER_FILE).is_file() for x in (directory, directory.parent)):
            raise make_missing_policy_error(directory)
        raise InputError(f"{path} does not exist. Pass a policy directory, like RUN/seed-0/policy.")
    text, weights = read_verified_file(path)
    try:
        header = PolicyHeader.model_validate_json(text)
    except ValidationError:
        raise make_corrupt_file_error(path) from None
    settings = header.world, header.action_repeat, header.fallback

    def build_modules() -> tuple[ObservationPipeline, Memory | None, Agent]:
        check_action_count(header.world.actions)
        pipeline = _build_pipeline(header, header.sensors or header.world.sensors, registry)
        pipeline.ignored = header.ignored
        if isinstance(pipeline, Perception):
            pipeline.create_projections(header.private)
            pipeline = pipeline.with_anchors(header.anchors, header.private)
        return pipeline, *build_memory_and_agent(
            parse_saved_table(registry, "memory", header.memory) if header.memory else None,
            parse_saved_table(registry, "agent", header.agent),
            pipeline.inputs,
            header.world.actions,
        )

    pipeline, memory, agent = _build_checked(path, build_modules)
    warn_if_sources_changed(path, header, registry)
    _load_weights(Controller(pipeline, agent.actor, *settings, memory), weights, path)
    return pipeline, agent, *settings, memory


def build_memory_and_agent(
    memory: ConfiguredPlugin[Any] | None,
    agent: ConfiguredPlugin[Any],
    inputs: Inputs,
    actions: ActionSpec,
) -> tuple[Memory | None, Agent]:
    """Build the optional `memory` on `inputs`, and `agent` on its hidden state or on `inputs`."""
    built_memory = memory.build(inputs, actions) if memory else None
    return built_memory, agent.build(Inputs(built_memory.size) if built_memory else inputs, actions)


def make_missing_policy_error(directory: Path) -> InputError:
    """Return the error for a `directory` whose run trained no agent."""
    return InputError(
        f"{directory} has no policy, because its run trained no agent. If it trained an encoder, "
        "load that with encoder.from in another recipe, or with mb.load_encoder."
    )


def load_encoder(folder: str | Path, *, registry: Registry | None = None) -> Perception:
    """Load the encoder in `folder`: a seed directory, or the directory of a one-seed run.

    The run need not have a policy. No code that the file names is executed.
    """
    path, *others = headers.find_encoders(Path(folder).expanduser()).values()
    if others:
        raise InputError(f"{folder} has several seeds. Pass one, such as {path.parents[1]}.")
    return read_encoder(path, registry or Registry.installed())


def read_encoder(
    path: Path, registry: Registry, sensors: Mapping[str, SensorSpec] | None = None
) -> Perception:
    """Load the encoder in the encoder or policy file `path`. `sensors` overrides its specs."""
    (header, _), (_, weights) = headers.read_header(path), read_verified_file(path)
    if path.name == POLICY_FILENAME:
        prefix = "perception."
        weights = {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)}
    specs = sensors or header.sensors
    perception = _build_checked(path, lambda: _build_pipeline(header, specs, registry))
    warn_if_sources_changed(path, header, registry)
    _load_weights(perception, weights, path)
    return cast(Perception, perception)


def read_verified_file(path: Path) -> tuple[str, dict[str, Tensor]]:
    """Return the header and the tensors of the weight file `path`, if its checksum matches."""
    metadata = headers.read_metadata(path)
    header = metadata.get(path.stem, "")
    try:
        with safe_open(path, "pt") as file:
            weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        checksum = compute_checksum(header, weights)
    except (SafetensorError, TypeError) as error:
        raise make_corrupt_file_error(path) from error
    if metadata.get("sha256") != checksum:
        raise make_corrupt_file_error(path)
    return header, weights


def _build_checked[T](path: Path, build: Callable[[], T]) -> T:
    """Call `build` after checking that it allocates at most `MAX_WEIGHTS` weights."""
    if (weight_count := count_weights(build)) > MAX_WEIGHTS:
        raise InputError(
            f"{path} describes {weight_count:,} weights, above the limit of {MAX_WEIGHTS:,}. "
            "Run its recipe again."
        )
    try:
        with use_torch_seed(0):  # Weight initialization must not advance the caller's RNG.
            return build()
    except SettingError as error:
        raise InputError(f"{path} has an invalid plugin config: {error}") from error


def _load_weights(module: nn.Module, weights: dict[str, Tensor], path: Path) -> None:
    try:
        module.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(
            f"{path} does not match the installed plugins. Install the versions that saved it. "
            f"{error}"
        ) from error


def _to_table(registry: Registry, kind: str, instance: object) -> dict[str, Any]:
    return registry.find_configured_plugin(kind, instance).to_table()


def _build_pipeline(
    header: EncoderHeader, sensors: Mapping[str, SensorSpec], registry: Registry
) -> ObservationPipeline:
    modalities, sensor_specs = {}, {}
    for name, table in header.modalities.items():
        plugin = parse_saved_table(registry, "modality", table)
        sensor = plugin.config.sensor_name(name)
        if sensor not in sensors:
            raise SettingError(f"modalities.{name}", f"there is no sensor {sensor!r}.")
        sensor_specs[sensor] = sensors[sensor]
        modalities[name] = plugin.build(plugin.config.part_of(sensor_specs[sensor]))
    if header.encoder is None:
        return RawSenses(modalities)
    plugin = parse_saved_table(registry, "encoder", header.encoder)
    encoded = {name: x for name, x in modalities.items() if name not in header.unencoded}
    perception = Perception(plugin.build(encoded), {x: modalities[x] for x in header.context})
    perception.sensor_specs, perception.is_aligned = sensor_specs, header.is_aligned
    perception.ranges, perception.check = header.ranges, header.check
    return perception
