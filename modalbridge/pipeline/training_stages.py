"""The stages that train an encoder, a memory or an agent, and their weight files."""

from abc import abstractmethod
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from safetensors.torch import load_file, save
from torch import nn

from ..artifacts.latent_report import LatentCheck, Range
from ..artifacts.stage_cache import Stored
from ..artifacts.weight_headers import TRAINING_FILE
from ..config.models import Dropout, EncoderConfig, WorldConfig
from ..config.registry import ConfiguredPlugin
from ..data.pairs import Pairs
from ..inference.observation_pipeline import RawSenses
from ..inference.perception import Perception
from ..inference.policy import Policy
from ..inference.policy_files import copy_state_dict
from ..interfaces.encoder import MultimodalEncoder
from ..interfaces.memory import Memory
from ..interfaces.modality import Modality
from ..monitoring.monitor import Monitor
from ..nn.layers import use_torch_seed
from ..recipes.builders import ModalityInputs
from ..training.agent import train_agent
from ..training.continuation import TrainingState
from ..training.encoder import train_encoder
from ..training.memory import train_memory
from ..training.refit import refit
from ..training.unseen_values import list_maskable_scalers
from ..utils.seeds import SeedPurpose, derive_seed
from .continuation import SourcePolicy
from .stage_inputs import Stage

_WEIGHTS_FILE, _CHECK_FILE = "weights.safetensors", "check.json"
_CHECK_JSON = TypeAdapter(tuple[LatentCheck | None, dict[str, list[Range]]])


@dataclass(frozen=True)
class TrainingStage(Stage):
    """A stage that trains a module on `device`, and writes its weights."""

    device: Stored[str]

    @abstractmethod
    def train(self, **options: Any) -> nn.Module:
        """Return the trained module, passing `options` to the training function."""

    def build(self, directory: Path, monitor: Monitor) -> None:
        """Write the trained weights, and an encoder's latent check, to `directory`."""
        self.write_weights(directory, monitor)

    def write_weights(self, directory: Path, monitor: Monitor, **options: Any) -> None:
        """Call `train` with `options`, and write its result to `directory`."""
        module = self.train(device=self.device.value, seed=self.seed, monitor=monitor, **options)
        (directory / _WEIGHTS_FILE).write_bytes(save(copy_state_dict(module)))
        if isinstance(module, Perception):
            content = _CHECK_JSON.dump_json((module.check, module.ranges))
            (directory / _CHECK_FILE).write_bytes(content)


def load_stage_weights[M: nn.Module](module: M, stage: Stored[Path]) -> Stored[M]:
    """Load the output of a finished `TrainingStage` into `module`, and key it by `stage`."""
    module.load_state_dict(load_file(stage.value / _WEIGHTS_FILE))
    if isinstance(module, Perception):
        content = (stage.value / _CHECK_FILE).read_bytes()
        module.check, module.ranges = _CHECK_JSON.validate_json(content)
    return Stored(module, stage.key)


@dataclass(frozen=True)
class EncoderStage(TrainingStage):
    """The inputs of `train_encoder`."""

    encoder: ConfiguredPlugin[EncoderConfig]
    modalities: ModalityInputs
    pairs: Stored[Pairs]
    paired: bool
    context: list[str] = field(default_factory=list)

    def build_modules(self) -> tuple[MultimodalEncoder, dict[str, Modality]]:
        """Build the encoder with the seed's initial weights, and the context modalities."""
        with use_torch_seed(derive_seed(self.seed, SeedPurpose.ENCODER)):
            modalities = self.modalities.build()
            context = {name: modalities.pop(name) for name in self.context}
            return self.encoder.build(modalities), context

    def train(self, **options: Any) -> Perception:
        """Train a new encoder."""
        encoder, context = self.build_modules()
        options |= {"context": context, "paired": self.paired}
        return train_encoder(encoder, self.pairs.value, **options)


@dataclass(frozen=True)
class RefitStage(TrainingStage):
    """The inputs of `refit`."""

    perception: Stored[Perception]
    pairs: Stored[Pairs]
    anchor: list[str]
    steps: int
    learning_rate: float

    def train(self, **options: Any) -> Perception:
        """Refit a copy of `perception`."""
        args = self.perception.value, self.pairs.value, self.anchor, self.steps, self.learning_rate
        return refit(*args, **options)


@dataclass(frozen=True)
class MemoryStage(TrainingStage):
    """The inputs of `train_memory`."""

    memory: Stored[Memory]
    perception: Stored[Perception | RawSenses]
    pairs: Stored[Pairs]
    modalities: list[str]
    action_repeat: int
    latent_noise: float

    def train(self, **options: Any) -> Memory:
        """Train `memory` in place."""
        args = self.memory.value, self.perception.value, self.pairs.value, self.modalities
        options |= {"action_repeat": self.action_repeat, "latent_noise": self.latent_noise}
        train_memory(*args, **options)
        return self.memory.value


@dataclass(frozen=True)
class AgentStage(TrainingStage):
    """The inputs of `train_agent`. The logged metrics are named after `tasks`."""

    initial: Stored[Policy]
    perception: Stored[Perception | RawSenses]
    pretrained: Stored[Memory] | None
    world: ConfiguredPlugin[WorldConfig]
    tasks: list[str]
    modalities: list[str]
    jointly: bool
    dropout: Dropout | None
    source: Stored[SourcePolicy] | None = None

    def build(self, directory: Path, monitor: Monitor) -> None:
        """Write the trained weights, and the state that continues their training."""
        policy = self.initial.value
        state = self.source.value.copy_weights(policy) if self.source else TrainingState()
        self.write_weights(directory, monitor, state=state)
        # Without metadata, whose key order is random, so that equal states have equal hashes.
        (directory / TRAINING_FILE).write_bytes(save(state.tensors))

    def train(self, **options: Any) -> nn.Module:
        """Train the agent and any memory of the `initial` policy in place."""
        agent, memory = self.initial.value.agent, self.initial.value.controller.memory
        if memory and self.pretrained:
            memory.load_state_dict(self.pretrained.value.state_dict())
        options |= {"memory": memory, "jointly": self.jointly, "dropout": self.dropout}
        with closing(self.world.build(agent.config.worlds)) as world:
            policy = train_agent(agent, world, self.perception.value, self.modalities, **options)
        return self.get_networks(policy)

    @staticmethod
    def get_networks(policy: Policy) -> nn.Module:
        """Return the actor, memory and scalers of `policy` that this stage changes."""
        scalers = (scaler for _, scaler in list_maskable_scalers(policy.controller.perception))
        modules = policy.controller.actor, policy.controller.memory, *scalers
        return nn.ModuleList([module for module in modules if module is not None])
