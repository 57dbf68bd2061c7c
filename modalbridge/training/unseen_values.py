"""Masking of the nearly constant features that never moved while an agent trained on raw frames.

Pairs cannot tell which those are, because the agent reaches states that random actions do not.
"""

from copy import deepcopy

from ..inference.observation_pipeline import ObservationPipeline, RawSenses
from ..nn.scaler import Scaler
from .frame_storage import FrameStorage
from .sentinels import list_robust_scalers


def list_maskable_scalers(pipeline: ObservationPipeline) -> list[tuple[str, Scaler]]:
    """Return the (modality name, scaler) pairs of a `RawSenses` with nearly constant features."""
    if not isinstance(pipeline, RawSenses):
        return []
    return [
        (name, scaler)
        for name, modality in pipeline.modalities.items()
        for scaler in list_robust_scalers(modality)
        if scaler.unseen_cutoff.isfinite().any()
        and scaler.shift.shape == modality.blank_feature().shape
    ]


def copy_if_maskable[P: ObservationPipeline](pipeline: P) -> P:
    """Return `pipeline`, or a copy if one agent's masks could otherwise affect another agent."""
    return deepcopy(pipeline) if list_maskable_scalers(pipeline) else pipeline


def mask_unseen_values(pipeline: ObservationPipeline, storage: FrameStorage) -> None:
    """Make `pipeline` ignore large changes of the features that have none in `storage`."""
    for name, scaler in list_maskable_scalers(pipeline):
        scaler.mask_unseen_values(chunk.cpu() for chunk in storage.iter_frames(name))
