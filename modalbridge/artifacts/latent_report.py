"""Serializable results of the latent alignment check."""

from dataclasses import dataclass, field

# Heuristic thresholds for the alignment warning.
MAX_DISTANCE = 0.5
MIN_RETRIEVAL_GAIN = 0.05

Range = tuple[float, float]
"""Minimum and maximum of a group of features."""


@dataclass(frozen=True)
class ModalityLatentStats:
    """Statistics of one modality's latent. `probe_r2` is None if the pairs have no probe state."""

    modality: str
    active_dimensions: int
    probe_r2: float | None


@dataclass(frozen=True)
class AlignmentStats:
    """Alignment metrics from modality `source` to modality `target`, which may be the same.

    Attributes:
        retrieval: Fraction of `source` latents whose nearest `target` latent is the paired one.
        chance: Expected `retrieval` of unrelated latents.
        distance: Distance between paired latents, relative to that between unpaired latents.
        generation_error: Error of `target` decoded from the `source` latent, if it has a decoder.
    """

    source: str
    target: str
    retrieval: float
    chance: float
    distance: float
    generation_error: float | None

    @property
    def aligned(self) -> bool:
        """Whether `retrieval` and `distance` both meet their thresholds."""
        min_retrieval = self.chance + MIN_RETRIEVAL_GAIN * (1 - self.chance)
        return self.retrieval >= min_retrieval and self.distance <= MAX_DISTANCE


@dataclass(frozen=True)
class LatentCheck:
    """Latent statistics per modality (`sources`) and per ordered modality pair (`links`).

    `held_out` is the number of held-out pairs measured. If it is too small, only `warning` is set.
    """

    held_out: int
    sources: list[ModalityLatentStats] = field(default_factory=list)
    links: list[AlignmentStats] = field(default_factory=list)
    warning: str | None = None


def format_alignment_warning(links: list[AlignmentStats]) -> str | None:
    """Return a warning that names the unaligned modality pairs in `links`, or None if none."""
    unaligned = [link for link in links if link.source != link.target and not link.aligned]
    if not unaligned:
        return None
    worst = max(unaligned, key=lambda link: (link.distance, -link.retrieval))
    pairs = dict.fromkeys(" and ".join(sorted([link.source, link.target])) for link in unaligned)
    return (
        f"The latent is not aligned between {'; '.join(pairs)}, so a policy is unlikely to "
        f"transfer between them. On held-out pairs, {worst.source}-to-{worst.target} retrieval "
        f"accuracy is {worst.retrieval:.0%} (chance {worst.chance:.0%}), and the paired latent "
        f"distance is {worst.distance:.0%} of the unpaired distance. Check that the observations "
        "are synchronized and share information, raise encoder.steps, or change encoder.type."
    )
