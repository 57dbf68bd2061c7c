"""Base classes of the recipe tables. A plugin's config extends the one for its kind.

Recipe validation imports only configs, so neither this module nor a subclass may import torch.
"""

from abc import abstractmethod
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from ..utils.errors import SettingError, suggest_name
from .references import RecipePath
from .required_inputs import infer_context
from .slices import SliceText, slice_spec
from .specs import ActionSpec, SensorSpec, WorldSpec, find_shape_error

Steps = Annotated[int, Field(ge=1, le=10**10)]
Worlds = Annotated[int, Field(ge=1, le=16_384)]
Width = Annotated[int, Field(ge=1, le=16_384)]
Layers = Annotated[list[Width], Field(max_length=32)]
BatchSize = Annotated[int, Field(ge=1, le=65_536)]
Seconds = Annotated[float, Field(ge=0, le=1e9)]
Subset = Annotated[list[str], Field(min_length=1)]
Precision = Literal["auto", "float32", "bfloat16"]
Norm = Literal["layer", "batch", "none"]
Activation = Literal["silu", "relu"]

DEFAULT_AUDIT_EPISODES = 50

_PRECISION = "Training precision. `auto` is bfloat16 if the CPU supports it, else float32."


class Config(BaseModel):
    """An immutable config that rejects unknown keys, NaN, infinity and values of the wrong type."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        strict=True,
        allow_inf_nan=False,
        validate_default=True,
        defer_build=True,
    )

    def modules(self) -> Collection[str]:
        """Return the names of additional modules whose source is part of the stage's cache key."""
        return ()

    def evidence(self) -> str:
        """Return extra data for the stage's cache key, such as a hash of files that it reads."""
        return ""

    # Keys that do not affect results, and are excluded from cache keys.
    speed_keys: ClassVar[frozenset[str]] = frozenset()
    # Values for the keys that a saved policy or encoder lacks, where they differ from the defaults.
    saved_defaults: ClassVar[Mapping[str, Any]] = {}


class WorldConfig(Config):
    """Base config of a world (a vectorized environment): the `[world]` table."""

    action_repeat: int = Field(
        default=1, ge=1, le=1000, description="Env steps for which each action is repeated."
    )
    frames_per_second: float | None = Field(
        default=None,
        ge=1e-9,
        le=1e9,
        description="Env steps per second, for timestamps and playback. Default: the world's own "
        "rate, such as 1 / `dt` of a Gymnasium env.",
    )

    # Evaluation raises an error for an episode that is still running after this many env steps.
    endless_episode_steps: ClassVar[float] = 100_000

    @abstractmethod
    def spec(self) -> WorldSpec:
        """Return the sensor and action specs of a world with this config."""

    def resolve_spec(self) -> WorldSpec:
        """Return `spec()`, with its frame rate replaced by `frames_per_second` if that is set."""
        spec, rate = self.spec(), self.frames_per_second
        return spec.model_copy(update={"frames_per_second": rate}) if rate else spec

    def enable_rendering(self) -> Self:
        """Return a config whose world can `render`, for a world in which that is optional."""
        return self

    def explain_missing_wins(self) -> str | None:
        """Return why no episode reported `won`, or None if the world has no win condition."""
        return None

    @property
    def playback_rate(self) -> float | None:
        """The env steps per second at which to display the world if its frame rate is unknown."""
        return None

    @property
    def label(self) -> str | None:
        """The world's name in results, or None to use the plugin's name."""
        return None

    @property
    def usual_count(self) -> int:
        """The maximum number of parallel environments for data collection and evaluation."""
        return 256


class ModalityConfig(Config):
    """Base config of a modality: a `[modalities.NAME]` table."""

    sensor: str | None = Field(
        default=None, description="Sensor to read. Default: the modality's name."
    )
    slice: SliceText | None = Field(
        default=None, description='Slice of each observation, such as "2" or ":, 0:2".'
    )
    stack: int = Field(default=2, ge=1, le=64, description="Frames to stack, oldest first.")
    hidden: Layers = Field(default=[256, 256], description="Hidden layer sizes of the trunk.")
    decoder_hidden: Layers = Field(default=[256], description="Hidden layer sizes of the decoder.")
    norm: Norm = Field(default="layer", description="Normalization after each dense layer.")
    activation: Activation = Field(default="silu", description="Activation after each layer.")

    # Keys that do not affect `Modality.features`, and are excluded from the pairs' cache key.
    network_keys: ClassVar[frozenset[str]] = frozenset(
        {"stack", "hidden", "decoder_hidden", "norm", "activation"}
    )

    def sensor_name(self, own_name: str) -> str:
        """Return the name of the sensor to read: `sensor` if set, otherwise `own_name`."""
        return self.sensor or own_name

    def find_batch_norm_key(self) -> str | None:
        """Return a key that adds batch normalization to the trunk, or None."""
        return "norm" if self.norm == "batch" else None

    def part_of(self, sensor: SensorSpec) -> SensorSpec:
        """Return the spec of `sensor` after `slice`, which `check` and the modality receive."""
        if problem := find_shape_error(sensor.shape):
            raise SettingError("sensor", f"observation {sensor} {problem}. Change its shape.")
        return slice_spec(sensor, self.slice)

    def check(self, sensor: SensorSpec) -> None:
        """Raise `SettingError` if this config is incompatible with the sliced `sensor` spec."""


class DataConfig(Config):
    """The `[data]` table: how paired observations are collected, or loaded from logs."""

    pairs: int = Field(
        default=200_000, ge=100, le=10**9, description="Env steps to record, with all modalities."
    )
    hold: float = Field(
        default=0.7, ge=0, lt=1, description="Action repeat probability of the random policy."
    )
    episode_frames: Steps | None = Field(
        default=None, description="Truncate recorded episodes at this many env steps."
    )
    retries: int = Field(
        default=0, ge=0, le=1000, description="Rewinds per ended episode, to reach later states."
    )
    rewind: int = Field(
        default=30, ge=1, le=10**6, description="Maximum env steps that a retry rewinds."
    )
    worlds: Worlds | None = Field(
        default=None, description="Maximum parallel environments. Default: set by the world."
    )
    probe: str | None = Field(
        default=None, description="Sensor recorded only for the latent check. Default: any `state`."
    )

    path: RecipePath | None = Field(
        default=None, description="Data set to load instead of recording. Its format is detected."
    )
    clock: str | None = Field(
        default=None,
        description="Logged sensor whose timestamps define the time steps. Default: the array "
        "`time`, or else the sensor with the lowest rate.",
    )
    time_unit: Literal["s", "ms", "us", "ns"] | None = Field(
        default=None, description="Unit of logged timestamps. Default for floats: seconds."
    )
    tolerance: Seconds | None = Field(
        default=None,
        description="Age in seconds after which a logged observation is masked. Default: 1.5 "
        "times its sensor's period.",
    )
    tolerance_of: dict[str, Seconds] = Field(default={}, description="`tolerance` for each sensor.")
    window: dict[str, Annotated[int, Field(ge=1, le=10**7)]] = Field(
        default={}, description="Per sensor: concatenate logged chunks and keep the last N samples."
    )
    text_bytes: int = Field(
        default=128, ge=1, le=65_536, description="Maximum bytes of logged text, without a world."
    )
    actions: bool = Field(default=True, description="Load the logged actions, if present.")

    def to_live_collection(self, pairs: int) -> DataConfig:
        """Return a copy that collects `pairs` samples in the world, without logs or retries."""
        cleared = {"path": None, "probe": None} if self.path else {}
        return self.model_copy(update={"pairs": pairs, "retries": 0, **cleared})

    def resolve_probe_sensor(self, world: WorldSpec) -> str | None:
        """Return the sensor of `world` that the latent check probes, or None if there is none."""
        if self.probe is None:
            state = world.sensors.get("state")
            return "state" if state and not find_shape_error(state.shape) else None
        if self.probe not in world.sensors:
            hint = suggest_name(self.probe, world.sensors)
            raise SettingError("probe", f"the world has no sensor {self.probe!r}. {hint}")
        if problem := find_shape_error(world.sensors[self.probe].shape):
            raise SettingError("probe", f"its observation {problem}. Choose another sensor.")
        return self.probe


class ReaderConfig(Config):
    """Base config of a data set reader: the `[reader]` table, which overrides format detection."""

    # Of the formats under `data.path` that have a sensor, those of the highest priority are read.
    priority: ClassVar[int] = 0
    # If True, `detect_format` matches loose files, and the reader receives all of `data.path`.
    groups_files: ClassVar[bool] = False
    # A small data set in this format, for `modalbridge check`.
    sample_path: ClassVar[Path | None] = None

    def detect_format(self, path: Path) -> bool:
        """Return whether the file or directory `path` is in this format, without an import."""
        return False


class SupervisedConfig(Config):
    """Optimizer settings for networks that are trained on the paired dataset."""

    steps: Steps = Field(default=8_000, description="Gradient steps.")
    batch_size: BatchSize = Field(default=256, description="Pairs per gradient step.")
    learning_rate: float = Field(default=2e-3, gt=0, le=1, description="Peak learning rate.")
    schedule: Literal["decay", "constant"] = Field(
        default="decay", description="Learning rate schedule. `decay`: warm up, hold, decay to 0."
    )
    adam_beta2: float = Field(default=0.99, gt=0, lt=1, description="AdamW's beta2 coefficient.")
    weight_decay: float = Field(default=0.01, ge=0, le=1, description="AdamW's weight decay.")
    precision: Precision = Field(default="auto", description=_PRECISION)


class EncoderConfig(SupervisedConfig):
    """Base config of a multimodal encoder: the `[encoder]` table."""

    latent_dim: int = Field(default=40, ge=1, le=4096, description="Shared latent dimension.")
    whiten: bool = Field(
        default=True, description="Rescale the latent by the agreement between modalities."
    )
    full_stacks: bool = Field(
        default=False, description="Skip each episode's first steps, whose frame stacks are padded."
    )
    decoder_steps: Steps | None = Field(
        default=None,
        description="Gradient steps to fit decoders on the frozen latent, if the method has none. "
        "Default: a quarter of `steps`, up to 2,000.",
    )

    def check(self, modalities: Collection[str]) -> None:
        """Raise `SettingError` if this config is incompatible with the named `modalities`."""


class MemoryConfig(SupervisedConfig):
    """Base config of a recurrent memory: the `[memory]` table."""

    steps: Steps = Field(default=3_000, description="Gradient steps of pretraining.")
    batch_size: BatchSize = Field(default=1024, description="Agent steps per pretraining batch.")
    length: int = Field(
        default=32, ge=2, le=10_000, description="Agent steps per sequence, if the agent sets none."
    )
    learning_rate: float = Field(default=1e-3, gt=0, le=1, description="Peak learning rate.")
    schedule: Literal["decay", "constant"] = Field(
        default="decay", description="Learning rate schedule. `decay` ends at 0."
    )
    max_gradient: float = Field(default=1, gt=0, description="Maximum gradient L2 norm.")

    # Whether it has auxiliary losses. Without them, only the agent's loss trains it.
    has_losses: ClassVar[bool] = False

    @property
    def reach(self) -> int:
        """The maximum prediction horizon of its losses, in agent steps."""
        return int(self.has_losses)

    def check(self, sensors: Mapping[str, SensorSpec], actions: ActionSpec) -> None:
        """Raise `SettingError` if this config is incompatible with `sensors` or `actions`.

        `sensors` is keyed by modality name, and is empty if the memory's input is a latent.
        """


class AgentConfig(Config):
    """Base config of an RL agent: the `[agent]` table."""

    steps: Steps = Field(default=1_000_000, description="Agent steps, over all environments.")
    worlds: Worlds = Field(default=256, description="Number of parallel environments.")
    episode_frames: Steps | None = Field(
        default=None, description="Truncate training episodes at this many env steps."
    )
    replay_size: int = Field(
        default=500_000, ge=1, le=10**9, description="Replay buffer capacity in agent steps."
    )
    precision: Precision = Field(default="auto", description=_PRECISION)
    latent_noise: float = Field(
        default=1, ge=0, le=100, description="Scale of cross-modal noise added to training latents."
    )
    private_features: bool = Field(
        default=True,
        description="Also give the agent a training modality's own features, in about half of "
        "the episodes, if another modality cannot predict them, and prefer the training "
        "modalities while all are present.",
    )
    normalize_rewards: bool = Field(
        default=True, description="Rescale each task's rewards in training. Scores are unscaled."
    )
    critic_warm_up: int | None = Field(
        default=None,
        ge=0,
        le=10**10,
        description="With `from`: agent steps in which only the critic learns. Default: 0 if "
        "the source saved its critic, and otherwise 30% of the longer of the two trainings.",
    )

    # Keys that determine what the actor's weights mean, so `agent.from` cannot change them.
    actor_keys: ClassVar[frozenset[str]] = frozenset()
    # The other agent types whose actor `Agent.load_actor` accepts.
    source_agents: ClassVar[frozenset[str]] = frozenset()
    # Whether it learns through `Replay.sampling` or `learning_from`, which backpropagate
    # into a memory.
    trains_jointly: ClassVar[bool] = False
    # Whether `learn` may run on a background thread, one agent step behind collection.
    learns_meanwhile: ClassVar[bool] = False

    @property
    def replay_capacity(self) -> int:
        """`replay_size`, capped at the number of transitions that training can collect."""
        return min(self.replay_size, self.steps + self.worlds)

    @property
    def first_update_step(self) -> int:
        """The number of agent steps that are collected before updates start."""
        return 0

    @property
    def window(self) -> int | None:
        """The length of its training sequences in agent steps, or None to use `memory.length`."""
        return None

    def check(self, actions: ActionSpec) -> None:
        """Raise `SettingError` if the agent does not support the action space `actions`."""


class StudentConfig(SupervisedConfig, AgentConfig):
    """Base config of an agent that learns from action labels instead of rewards."""

    steps: Steps = Field(default=2_000, description="Gradient steps on each set of labels.")
    batch_size: BatchSize = Field(default=256, description="Labeled frames per gradient step.")
    learning_rate: float = Field(default=1e-3, gt=0, le=1, description="Peak learning rate.")
    encoder_lr_scale: float = Field(
        default=1, ge=0, le=100, description="Learning rate factor of the encoder. 0 freezes it."
    )
    max_grad_norm: float = Field(default=1, gt=0, description="Maximum gradient L2 norm.")

    chunk: int = Field(
        default=1,
        ge=1,
        le=1000,
        description="Agent steps of actions to predict. The policy executes the first.",
    )

    # These settings of RL training do not apply.
    worlds: ClassVar[int] = 1  # type: ignore[misc]
    episode_frames: ClassVar[None] = None  # type: ignore[misc]
    replay_size: ClassVar[int] = 1  # type: ignore[misc]
    critic_warm_up: ClassVar[None] = None  # type: ignore[misc]
    latent_noise: ClassVar[float] = 0  # type: ignore[misc]
    private_features: ClassVar[bool] = False  # type: ignore[misc]
    normalize_rewards: ClassVar[bool] = False  # type: ignore[misc]


class Dropout(Config):
    """Settings for randomly masking modalities while the agent trains."""

    chance: float = Field(
        default=0.5, gt=0, le=1, description="Drop probability per modality. One always remains."
    )
    frames: float = Field(default=20, ge=1, description="Mean env steps between mask resamples.")


class ProtocolConfig(Config):
    """Base config of a training and evaluation protocol: the `[protocol]` table."""

    train: Subset = Field(description="Modalities that the policy trains on.")
    context: list[str] | Literal["auto"] = Field(
        default="auto",
        description="Modalities that bypass the encoder, and that every action requires. `auto`: "
        "those in `train` and in every test set, unless a set has no others.",
    )
    episodes: int = Field(default=1000, ge=1, le=10**7, description="Episodes per evaluation.")
    discount: float = Field(
        default=0.99, ge=0, le=1, description="Discount per env step for `discounted_return`."
    )
    controls: bool = Field(
        default=True,
        description="Also evaluate random and untrained policies, and audit the sensors.",
    )
    audit_episodes: int = Field(
        default=DEFAULT_AUDIT_EPISODES,
        ge=0,
        le=10**7,
        description="Maximum episodes per ablation of the sensor audit. 0 turns the audit off.",
    )

    # If False, [encoder] is validated and then ignored. If None, it is used when present.
    uses_encoder: ClassVar[bool | None] = True
    # If False, so are [agent] and [[faults]], and [world] is optional when `data.path` is set.
    uses_agent: ClassVar[bool] = True
    # If False, [memory] is optional with an agent, and ignored without one.
    needs_memory: ClassVar[bool] = False
    # If False, the memory is frozen while the agent trains.
    trains_jointly: ClassVar[bool] = False

    @property
    def trains_agent(self) -> bool:
        """Whether [agent] is trained by RL. If False, it is a student, such as `bc`."""
        return True

    def modules(self) -> Collection[str]:
        """Return the modules of the configs nested in this one, such as a `TeacherConfig`."""
        nested = [value for value in vars(self).values() if isinstance(value, Config)]
        return [module for config in nested for module in config.modules()]

    @property
    def student_table(self) -> Mapping[str, Any] | None:
        """The agent table of a student beside [agent], which then acts on the test modalities."""
        return None

    @property
    def pretrains_memory(self) -> bool:
        """Whether the memory is pretrained on the pairs before the agent trains."""
        return True

    def get_test_sets(self, modalities: Collection[str]) -> list[list[str]]:
        """Return the subsets of `modalities` to evaluate on, from which `context` is inferred."""
        return []

    def resolve_context(self, modalities: Collection[str]) -> list[str]:
        """Return the sorted names of the context among `modalities`, resolving "auto"."""
        if self.context == "auto":
            return infer_context(self.train, self.get_test_sets(modalities))
        return sorted(self.context)

    def check_recipe(self, recipe: Any) -> None:
        """Raise `SettingError` if `recipe`, whose tables are valid, does not suit this protocol."""

    def check(self, modalities: Collection[str]) -> None:
        """Raise `SettingError` if the protocol names a modality that is not in `modalities`."""
        self.check_subset("train", self.train, modalities)

    @staticmethod
    def check_subset(key: str, subset: list[str], modalities: Collection[str]) -> None:
        """Raise `SettingError` at `key` if `subset` has duplicates or names not in `modalities`."""
        for name in subset:
            if name not in modalities:
                hint = f"{suggest_name(name, modalities)} To use another, add [modalities.{name}]."
                raise SettingError(key, f"{name!r} is not one of the recipe's modalities. {hint}")
            if subset.count(name) > 1:
                raise SettingError(key, f"{name!r} appears twice in one subset. List it once.")


class ImitationConfig(ProtocolConfig):
    """Base config of a protocol that clones the actions in `data.path`, and needs no world."""

    held_out_every: int = Field(
        default=5, ge=2, description="Hold out the last of every this many episodes."
    )
    held_out_episodes: list[Annotated[int, Field(ge=0)]] = Field(
        default=[], description="Episodes to hold out instead, numbered from 0 in reading order."
    )
    validation: bool = Field(
        default=False, description="For tuning: discard the held-out episodes, and split the rest."
    )
    discrete: bool | None = Field(
        default=None,
        description="Whether logged actions are discrete. Default: if they are integers, except "
        "a single one whose range has over 256 values.",
    )

    @property
    def trains_agent(self) -> bool:
        """False, because `[agent]` learns from labels and not from rewards."""
        return False

    @property
    def pretrains_memory(self) -> bool:
        """False, because the imitation loss trains the memory."""
        return False
