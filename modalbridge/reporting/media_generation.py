"""Generation of report media. It needs the env and plugins, so it runs at the end of a run."""

import io
import wave
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import PIL.Image
import torch
from torch import Tensor

from ..artifacts.dependencies import DependencyTracker
from ..artifacts.stage_cache import StageCache
from ..artifacts.weight_headers import ENCODER_FILE, POLICY_FILE, parse_weights_header, read_header
from ..inference.generation import Frames, extract_observed_frames, generate
from ..inference.perception import Perception
from ..inference.policy_files import load_encoder
from ..pipeline.samples import record_episode
from ..pipeline.saved_run import SavedRun
from ..utils.files import write_atomically
from .media import MEDIA_FILE, GenerationSample, LatentProjection, Media, MediaFile

SCATTER_POINT_COUNT = 240
SAMPLE_STEPS = 120
MAX_TARGETS, THUMBNAIL_COUNT, THUMBNAIL_SIZE, MAX_LINE_BYTES = 4, 6, 160, 400
MAX_AUDIO_BYTES = 600_000

_MediaBuilder = Callable[[SavedRun, int], Media]


def write_media(run: SavedRun, cache: StageCache) -> list[str]:
    """Write the media file of `run`'s first finished seed. Return an error per failed part."""
    seed = run.seeds[0]
    directory = run.result.folder / f"seed-{seed}"
    weights = [path for x in (POLICY_FILE, ENCODER_FILE) if (path := directory / x).is_file()]
    if not weights:
        return []
    builders: dict[str, _MediaBuilder] = {}
    # A student's training outdates the encoder's example latents and decoders.
    is_eligible = run.recipe.encoder and not run.recipe.has_student
    if has_latent := is_eligible and read_header(weights[0])[0].is_aligned:
        builders["plot of latents"] = _build_latent_plot
    if weights[0] == directory / POLICY_FILE and run.recipe.chosen_world:
        builders |= {"generated frames": _build_samples} if has_latent else {}
        builders["clip"] = _build_clip

    checksum = parse_weights_header(weights[0].read_bytes())["__metadata__"]["sha256"]
    media, inputs = Media(), [run.result.identity, seed, checksum]
    tracker = DependencyTracker(run.recipe.list_configured_plugins())
    for name, build in builders.items():
        # Each part has its own cache entry, so the next run retries only the parts that failed.
        write_part = partial(_write_part, build, run, seed)
        try:
            entry, _ = cache.get_or_build("media", [name, inputs], write_part, tracker=tracker)
        except Exception as error:
            media.problems.append(f"Failed to generate the {name}: {type(error).__name__}: {error}")
        else:
            part = Media.model_validate_json((entry / MEDIA_FILE).read_bytes())
            media = media.model_copy(update={x: getattr(part, x) for x in part.model_fields_set})
    write_atomically(directory / MEDIA_FILE, media.model_dump_json().encode())
    return media.problems


@torch.no_grad()
def _write_part(build: _MediaBuilder, run: SavedRun, seed: int, directory: Path) -> None:
    content = build(run, seed).model_dump_json(exclude_unset=True)
    (directory / MEDIA_FILE).write_bytes(content.encode())


def _build_clip(run: SavedRun, seed: int) -> Media:
    from ..viewer.recording import record_clip  # noqa: PLC0415 (not needed on a cache hit)

    gif = record_clip(run, seed)
    return Media(clip=MediaFile(kind="image/gif", content=gif) if gif else None)


def _build_latent_plot(run: SavedRun, seed: int) -> Media:
    perception = load_encoder(run.result.folder / f"seed-{seed}", registry=run.recipe.registry)
    return Media(latents=project_latents(perception))


def project_latents(perception: Perception) -> LatentProjection:
    """Project `perception.examples` [modalities, samples, latent] onto two principal components.

    All modalities share one projection, which preserves any offset between them.
    """
    latents = perception.shared_examples.double()
    latents = latents - latents.mean(dim=(0, 1))
    latents = torch.nn.functional.pad(latents, (0, 1))  # The latent size can be 1.
    variances, components = torch.linalg.eigh(latents.flatten(0, 1).T.cov())
    projected = latents[:, :SCATTER_POINT_COUNT] @ components[:, [-1, -2]]
    points = zip(perception.shared_modalities, projected.round(decimals=4).tolist(), strict=True)
    variance_ratio = (variances[-2:].sum() / variances.sum()).nan_to_num().item()
    return LatentProjection(points=dict(points), share=variance_ratio)


def _build_samples(run: SavedRun, seed: int) -> Media:
    """Generate each modality from the others, starting with those absent from the first test."""
    policy, names = run.load_policy(seed), run.recipe.required_inputs.any_of
    test = next((row["test"] for row in run.result.rows if row["test"]), names)
    recording, samples = record_episode(run, seed, policy, test, policy.sensors, SAMPLE_STEPS), []
    for target in sorted(names, key=lambda name: name in test)[:MAX_TARGETS]:
        others = [name for name in names if name != target] or names
        sources = others if target in test else [name for name in test if name in names]
        observed = extract_observed_frames(policy, recording, target)
        predicted = generate(policy, recording, target, given=sources)
        steps, true, generated = _encode_frames(observed, predicted)
        if not true:
            continue
        sample = GenerationSample(
            target=target, given=sources, frames=steps, true=true, generated=generated
        )
        modality = observed.modality
        raw = torch.from_numpy(np.asarray(recording[modality.sensor_name(target)])[steps])
        if generated[0].kind == "audio/wav" and (audio := modality.waveform(modality.part_of(raw))):
            sample.true, sample.is_waveform = [_encode_wav(*audio)], True
        samples.append(sample)
    return Media(samples=samples)


def _encode_frames(
    observed: Frames, generated: Frames
) -> tuple[list[int], list[MediaFile], list[MediaFile]]:
    """Return the env steps to show and both inputs' files, empty for an unsupported file type."""

    def encode_steps(frames: Frames, indices: list[int]) -> bytes:
        return Frames(frames.modality, frames.values[indices]).to_file()[1]

    count = len(observed.values)
    steps = np.unique(np.linspace(0, count - 1, THUMBNAIL_COUNT).astype(int)).tolist()
    suffix, excerpt = Frames(observed.modality, observed.values[:THUMBNAIL_COUNT]).to_file()
    if suffix == ".wav":
        steps = list(range(min(count, max(MAX_AUDIO_BYTES * THUMBNAIL_COUNT // len(excerpt), 1))))

    def to_files(frames: Frames) -> list[MediaFile]:
        if suffix == ".wav":
            return [MediaFile(kind="audio/wav", content=encode_steps(frames, steps))]
        if suffix == ".png":
            return [_create_thumbnail(encode_steps(frames, [step])) for step in steps]
        if suffix in (".csv", ".txt"):
            lines = [line[:MAX_LINE_BYTES] for line in encode_steps(frames, steps).splitlines()]
            return [MediaFile(kind="text/plain", content=b"\n".join(lines[:THUMBNAIL_COUNT]))]
        return []

    return steps, to_files(observed), to_files(generated)


def _encode_wav(waveforms: Tensor, sample_rate: float) -> MediaFile:
    """Concatenate `waveforms` [steps, channels, samples] in [-1, 1] into a 16-bit WAV file."""
    buffer, pcm = io.BytesIO(), (waveforms.clamp(-1, 1).transpose(1, 2) * 32767).round().short()
    with wave.open(buffer, "wb") as writer:
        writer.setparams((waveforms.shape[1], 2, round(sample_rate), 0, "NONE", ""))
        writer.writeframes(pcm.numpy().tobytes())
    return MediaFile(kind="audio/wav", content=buffer.getvalue())


def _create_thumbnail(png: bytes) -> MediaFile:
    image, buffer = PIL.Image.open(io.BytesIO(png)), io.BytesIO()
    image.thumbnail((THUMBNAIL_SIZE, THUMBNAIL_SIZE))
    image.save(buffer, "PNG")
    return MediaFile(kind="image/png", content=buffer.getvalue())
