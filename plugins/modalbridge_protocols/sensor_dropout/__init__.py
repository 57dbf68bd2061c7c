"""The `sensor_dropout` protocol."""

from collections.abc import Collection

import modalbridge as mb

from ..config import TransferConfig


class SensorDropoutConfig(mb.Dropout, TransferConfig):
    """Train the policy on several modalities with random modality dropout. Not zero-shot."""

    def check(self, modalities: Collection[str]) -> None:
        """Also require at least two of `modalities` in `train`."""
        super().check(modalities)
        if len(self.train) < 2:
            raise mb.SettingError(
                "train", f"dropout always keeps one modality. List at least two, got {self.train}."
            )
        if len(set(self.train) - set(context := self.resolve_context(modalities))) < 2:
            problem = f"dropout never drops the context {context}, and keeps one other modality."
            raise mb.SettingError("train", f"{problem} Add one, or set protocol.context = [].")


@mb.hookimpl
def register_protocols(register: mb.Register) -> None:
    """Register the `sensor_dropout` protocol."""
    register("sensor_dropout", SensorDropoutConfig, f"{__name__}.protocol:SensorDropout")
