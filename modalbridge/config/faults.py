"""The `[fallback]` and `[[faults]]` tables: sensor fault handling and fault injection."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from ..utils.errors import SettingError, suggest_name
from .models import Config, ModalityConfig, ProtocolConfig, Subset
from .safe_action import SafeAction, resolve_safe_action
from .slices import SliceText, has_overlap, slice_spec
from .specs import SensorSpec, WorldSpec

StepCount = Annotated[int, Field(ge=1, le=10**9)]
StepIndex = Annotated[int, Field(ge=0, le=10**9)]
FaultKind = Literal[
    "dead", "intermittent", "frozen", "noisy", "late", "nan", "blank", "saturated", "noise_only",
    "occluded", "rescaled", "shifted", "clock_ahead", "clock_reversed",
]  # fmt: skip
Severity = Annotated[float, Field(ge=0, le=100)]

# The kinds whose severity is the fraction of episodes that they affect.
EPISODE_KINDS = ("dead", "frozen", "blank", "saturated", "noise_only", "clock_reversed")
CLOCK_KINDS = ("clock_ahead", "clock_reversed")
_UNBOUNDED_KINDS = ("late", "noisy", "rescaled", "shifted", "clock_ahead")

DEFAULT_SEVERITIES: dict[FaultKind, list[float]] = {
    "intermittent": [0.25, 0.5, 0.75],
    "noisy": [0.25, 0.5, 1, 2],
    "late": [1, 2, 4, 8],
    "occluded": [0.25, 0.5, 0.75],
    "rescaled": [0.01, 100],
    "shifted": [100],
    "clock_ahead": [100],
}


def _to_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _casefold_text(value: Any) -> Any:
    return value.casefold() if isinstance(value, str) else value


_FLOAT_OR_LIST = BeforeValidator(_to_list, json_schema_input_type=float | list[float])
_INT_OR_LIST = BeforeValidator(_to_list, json_schema_input_type=int | list[int])
Onset = Annotated[list[StepIndex], Field(min_length=1, max_length=2), _INT_OR_LIST]
Severities = Annotated[list[Severity], Field(min_length=1, max_length=100), _FLOAT_OR_LIST]


class FallbackConfig(Config):
    """The `[fallback]` table: how a policy detects and handles unusable sensors."""

    health_model: bool = Field(
        default=True, description="Mask blank, saturated, noisy, stuck and abnormal observations."
    )
    stale_frames: StepCount = Field(default=3, description="Staleness threshold in env steps.")
    stale_frames_of: dict[str, StepCount] = Field(default={}, description="Per-modality threshold.")
    repetition: list[str] = Field(
        default=[],
        description="Modalities that are also stale after `stale_frames` identical observations.",
    )
    safe_action: SafeAction | None = Field(
        default=None, description="Env action to take with no usable sensor. If unset, raise."
    )

    def check(self, modalities: Collection[str], world: WorldSpec) -> None:
        """Raise `SettingError` for a name not in `modalities`, or an action not in `world`."""
        ProtocolConfig.check_subset("repetition", self.repetition, modalities)
        ProtocolConfig.check_subset("stale_frames_of", list(self.stale_frames_of), modalities)
        resolve_safe_action(self.safe_action, world)


class _FaultBase(Config):
    kind: Annotated[FaultKind, BeforeValidator(_casefold_text)] = Field(description="Fault type.")
    slice: SliceText | None = Field(default=None, description="Sensor slice to corrupt.")
    onset: Onset = Field(
        default=[0, 19], description="First faulty env step, or a range to sample it from."
    )
    duration: StepCount | None = Field(
        default=None, description="Fault duration in env steps. Default: until the episode ends."
    )
    timestamps: bool = Field(
        default=False, description="Pass capture times to the policy. Clock faults always do."
    )


class Fault(_FaultBase):
    """A sensor fault to inject: a `[[faults]]` table for one sensor at one severity."""

    sensor: str
    severity: Severity = 1

    def check(self, tested: Mapping[str, SensorSpec]) -> None:
        """Raise `SettingError` if the fault is invalid for the `tested` sensor specs."""
        if self.sensor not in tested:
            hint = suggest_name(self.sensor, tested)
            raise SettingError("sensor", f"no tested modality reads {self.sensor!r}. {hint}")
        slice_spec(tested[self.sensor], self.slice)
        if self.onset[0] > self.onset[-1]:
            raise SettingError("onset", f"range {self.onset} is reversed. Swap its bounds.")
        if self.kind in CLOCK_KINDS and self.slice is not None:
            raise SettingError("slice", "a timestamp applies to the entire sensor. Remove `slice`.")
        if self.kind == "late" and self.severity % 1:
            raise SettingError("severity", f"delay {self.severity:g} must be an integer.")
        if self.kind not in _UNBOUNDED_KINDS and self.severity > 1:
            raise SettingError("severity", f"fraction {self.severity:g} must be in [0, 1].")

    def affects_modality(self, world: WorldSpec, name: str, modality: ModalityConfig) -> bool:
        """Return whether `modality`, called `name`, reads a faulty element of `world`'s sensor."""
        uses_sensor = modality.sensor_name(name) == self.sensor
        return uses_sensor and has_overlap(world.sensors[self.sensor], self.slice, modality.slice)


class FaultConfig(_FaultBase):
    """A `[[faults]]` table, which may cover several sensors and severities."""

    sensor: str | None = Field(default=None, description="Default: each tested sensor in turn.")
    test: Subset | None = Field(default=None, description="Modalities to use. Default: all.")
    severity: Severities | None = Field(
        default=None, description="One value or a list. The default depends on `kind`."
    )
    fallback_off: bool = Field(
        default=True, description="Also evaluate the policy with fault detection disabled."
    )

    def expand_cases(self, tested: Mapping[str, SensorSpec]) -> list[Fault]:
        """Return one validated `Fault` for each selected sensor in `tested` and each severity."""
        if self.slice is not None and self.sensor is None:
            raise SettingError("slice", "a slice applies to one sensor. Set `sensor` too.")
        fields = self.model_dump(include=set(_FaultBase.model_fields), exclude_none=True)
        cases = [
            Fault(sensor=sensor, severity=severity, **fields)
            for sensor in (sorted(tested) if self.sensor is None else [self.sensor])
            for severity in dict.fromkeys(self.severity or DEFAULT_SEVERITIES.get(self.kind, [1]))
        ]
        for case in cases:
            case.check(tested)
        return cases
