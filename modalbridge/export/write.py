"""The export entry point: convert a policy or encoder to ONNX, verify the model and write it."""

import gc
import os
from pathlib import Path

from ..inference.perception import Perception
from ..inference.policy import Policy
from ..utils.errors import InputError
from ..utils.extras import require_extra
from ..utils.files import write_atomically
from .flat_controller import FlatController
from .flat_encoder import FlatEncoder


def export_onnx(policy: Policy | Perception, path: str | Path, *, overwrite: bool = False) -> Path:
    """Write `policy` to `path` as one ONNX model, after verifying it with onnxruntime.

    `policy` may also be an encoder from `load_encoder`, whose model outputs the shared latent.

    Returns:
        `path`, with `~` expanded.

    Raises:
        InputError: If `path` is not writable, or exists and `overwrite` is false, or if the
            weights exceed 2 GB.
        PluginError: If a plugin cannot be exported, or the model's outputs differ from `policy`'s.
    """
    if not isinstance(policy, Policy | Perception):
        raise InputError(
            f"Cannot export a {type(policy).__name__}. Pass the result of mb.Policy.load, "
            "mb.load_encoder or mb.train_encoder."
        )
    module = FlatController(policy) if isinstance(policy, Policy) else FlatEncoder(policy)
    path = Path(path).expanduser()
    if path.is_dir():
        raise InputError(f"{path} is a directory. Pass a file, such as {path / module.kind}.onnx.")
    if path.exists() and not overwrite:
        raise InputError(f"{path} already exists. Pass --overwrite, or another path with --out.")
    require_extra("onnx", "onnx", "onnxruntime", "onnxscript")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime reads this at import time.
    was_gc_enabled = gc.isenabled()
    gc.disable()  # The imports and the tracing allocate many long-lived objects and little garbage.
    try:
        from .convert import to_onnx  # noqa: PLC0415
        from .verify import verify_model  # noqa: PLC0415

        model = to_onnx(module)
        verify_model(module, model)
    finally:
        if was_gc_enabled:
            gc.enable()
    try:
        write_atomically(path, model)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Pass another --out.") from None
    return path
