"""Lookup of the weights to export from file names, without loading them."""

from pathlib import Path

from ..artifacts.weight_headers import ENCODER_FILE, POLICY_FILE, find_weight_file
from ..utils.errors import InputError

POLICY_EXPORT, ENCODER_EXPORT = "policy.onnx", "encoder.onnx"
# The default export paths in a seed directory. Each lies beside its weights.
EXPORT_FILES = [
    Path(weights).with_name(name).as_posix()
    for weights, name in [
        (POLICY_FILE, POLICY_EXPORT),
        (POLICY_FILE, ENCODER_EXPORT),
        (ENCODER_FILE, ENCODER_EXPORT),
    ]
]


def select_weight_file(directory: Path, seed: int | None) -> Path:
    """Return the policy's weight file, or the encoder's if the run trained no agent.

    Args:
        directory: A run, seed, policy or encoder directory.
        seed: The seed to select in a run directory. None selects the lowest.
    """
    if seed is None and (file := find_weight_file(directory)):
        return file
    files = {
        int(number): file
        for path in directory.glob("seed-*")
        if (number := path.name.removeprefix("seed-")).isdecimal()
        and (file := find_weight_file(path))
    }
    if seed is None and not files:
        raise InputError(
            f"No policy or encoder in {directory}. Pass a run, seed or policy directory."
        )
    if seed is not None and seed not in files:
        hint = f"Choose from {sorted(files)}." if files else "Pass a run directory, or omit --seed."
        raise InputError(f"{directory} has no policy or encoder for seed {seed}. {hint}")
    return files[min(files) if seed is None else seed]
