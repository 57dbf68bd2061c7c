"""Locates encoder and policy weight files, and reads their headers without importing torch."""

import json
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, PositiveInt

from ..config.faults import FallbackConfig
from ..config.specs import SensorSpec, WorldSpec
from ..utils import formats
from ..utils.errors import InputError
from .latent_report import LatentCheck, Range

ENCODER_FILE = "encoder/encoder.safetensors"
POLICY_FILE = "policy/policy.safetensors"
TRAINING_FILE = "training_state.safetensors"
_MAX_HEADER_BYTES = 10**8  # As in safetensors.


class EncoderHeader(BaseModel):
    """Metadata saved with an encoder. `sensors` has the specs that `modalities` were built for."""

    sensors: dict[str, SensorSpec] = {}
    modalities: dict[str, dict[str, Any]]
    encoder: dict[str, Any] | None
    context: list[str] = []
    unencoded: list[str] = []  # The context modalities for which the encoder has no networks.
    ranges: dict[str, list[Range]] = {}
    check: LatentCheck | None = None
    is_aligned: bool = True


class PolicyHeader(EncoderHeader):
    """Metadata saved with a policy."""

    world: WorldSpec
    action_repeat: PositiveInt
    memory: dict[str, Any] | None = None
    agent: dict[str, Any]
    fallback: FallbackConfig = FallbackConfig()
    anchors: Sequence[str] = ()
    private: Sequence[str] = ()
    ignored: Sequence[str] = ()


def find_encoder_files_by_seed(directory: Path, seeds: Collection[int]) -> dict[int, Path]:
    """Map each of `seeds` to the encoder file of the same seed in `directory`.

    If `directory` contains only one encoder, all seeds share it.
    """
    return _match_seeds(directory, find_encoders(directory), seeds, "encoder")


def find_policy_files_by_seed(directory: Path, seeds: Collection[int]) -> dict[int, Path]:
    """Map each of `seeds` to a policy file, by the rules of `find_encoder_files_by_seed`."""
    files = {k: x for k, x in _find_weight_files(directory).items() if x.stem == "policy"}
    if not files:
        problem = "has no trained policy" if directory.is_dir() else "is not a directory"
        raise InputError(f"{directory} {problem}. Pass a run, seed or policy directory.")
    return _match_seeds(directory, files, seeds, "policy")


def _match_seeds(
    directory: Path, files: dict[str, Path], seeds: Collection[int], kind: str
) -> dict[int, Path]:
    if len(files) == 1:
        return dict.fromkeys(seeds, *files.values())
    for seed in seeds:
        if f"seed-{seed}" not in files:
            raise InputError(
                f"{directory} has {', '.join(files)}, but no seed-{seed}. Use the same seeds, "
                f"or pass one seed's directory to share its {kind}."
            )
    return {seed: files[f"seed-{seed}"] for seed in seeds}


def find_encoders(directory: Path) -> dict[str, Path]:
    """Find the policy or encoder weight files in `directory`, keyed by directory name.

    `directory` is a run directory, a seed directory or the parent of the file itself.
    """
    if not (files := _find_weight_files(directory)):
        raise InputError(f"No trained encoder in {directory}. Pass a run or seed directory.")
    return files


def _find_weight_files(directory: Path) -> dict[str, Path]:
    files = {}
    for parent in [directory, *sorted(directory.glob("seed-*"))]:
        if path := find_weight_file(parent):
            files[parent.name] = path
    return files


def find_weight_file(directory: Path) -> Path | None:
    """Return the policy file, or else the encoder file, of a seed, policy or encoder directory."""
    names = POLICY_FILE, Path(POLICY_FILE).name, ENCODER_FILE, Path(ENCODER_FILE).name
    return next(filter(Path.is_file, map(directory.joinpath, names)), None)


def read_header(path: Path) -> tuple[EncoderHeader, str]:
    """Return the encoder header and the SHA-256 checksum stored in the weight file `path`."""
    header, checksum = _parse_header(path, EncoderHeader)
    if header.encoder is None:
        raise InputError(f"The policy {path} has no encoder. Pass a run that has [encoder].")
    return header, checksum


def read_policy_header(path: Path) -> tuple[PolicyHeader, str]:
    """Return the header and the SHA-256 checksum stored in the policy file `path`."""
    return _parse_header(path, PolicyHeader)


def _parse_header[H: EncoderHeader](path: Path, model: type[H]) -> tuple[H, str]:
    metadata = read_metadata(path)
    try:
        fields = json.loads(metadata[path.stem])
        fields["sensors"] = fields.get("sensors") or fields["world"]["sensors"]
        return model.model_validate(fields), metadata["sha256"]
    except formats.CORRUPT_FILE_ERRORS:
        raise make_corrupt_file_error(path) from None


def read_metadata(path: Path) -> dict[str, str]:
    """Read the metadata of the safetensors file `path`, and validate its format version.

    The header is parsed directly, because the safetensors library would import NumPy or torch.
    """
    try:
        with path.open("rb") as file:
            if (length := int.from_bytes(file.read(8), "little")) > _MAX_HEADER_BYTES:
                raise make_corrupt_file_error(path)
            metadata: dict[str, str] = json.loads(file.read(length))["__metadata__"]
        formats.check_format_version(path, int(metadata["format"]), formats.WEIGHTS_FORMAT)
    except formats.NewerFormatError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (*formats.CORRUPT_FILE_ERRORS, OverflowError):
        raise make_corrupt_file_error(path) from None
    return metadata


def make_corrupt_file_error(path: Path) -> InputError:
    """Create the error to raise when the weight file `path` is corrupt."""
    return InputError(f"{path} is corrupt. Restore the file or rerun its recipe.")


def parse_weights_header(content: bytes) -> Any:
    """Parse the JSON header of `content`, the bytes of a safetensors file."""
    return json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
