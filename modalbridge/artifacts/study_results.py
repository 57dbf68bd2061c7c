"""A study's output directory: `study.json`, and one run directory per variation."""

from dataclasses import dataclass, field
from pathlib import Path

from pydantic import BaseModel

from ..config.published import PublishedScore
from ..utils.errors import InputError
from ..utils.files import write_atomically
from ..utils.formats import CORRUPT_FILE_ERRORS, STUDY_FORMAT, NewerFormatError, read_versioned_json
from .results import Result, render_notebook_html

STUDY = "study.json"


class _StudyManifest(BaseModel):
    format: int = STUDY_FORMAT
    variations: dict[str, str]  # Maps each variation name to its `Result.identity`.
    published: list[PublishedScore]
    source: str
    failed: dict[str, dict[int, str]]


def read_study_file(directory: Path) -> _StudyManifest:
    """Read `study.json` in `directory`. Raise `InputError` if it is corrupt or too new."""
    try:
        return _StudyManifest.model_validate(read_versioned_json(directory / STUDY, STUDY_FORMAT))
    except NewerFormatError:
        raise
    except CORRUPT_FILE_ERRORS:
        raise InputError(f"{directory / STUDY} is corrupt. Rerun the study.") from None


@dataclass
class StudyResult:
    """The results of a study, whose output directory is `folder`.

    Attributes:
        runs: The result of each variation, by name.
        published: Reference scores to compare against. `source` is their label in reports.
        failed: Error messages, by variation name and seed.
    """

    folder: Path
    runs: dict[str, Result]
    published: list[PublishedScore] = field(default_factory=list)
    source: str = "published"
    failed: dict[str, dict[int, str]] = field(default_factory=dict)

    @classmethod
    def from_source(cls, source: str | Path | Result | StudyResult) -> StudyResult:
        """Convert `source`, a result or an output directory, to a `StudyResult`.

        A single run becomes a study with one variation, named after the run's directory.
        """
        if isinstance(source, StudyResult):
            return source
        if isinstance(source, Result):
            return cls(source.folder, {source.folder.resolve().name: source})
        directory = Path(source).expanduser()
        if not (directory / STUDY).exists():
            return cls.from_source(Result.load(directory))
        manifest = read_study_file(directory)
        runs = {name: Result.load(directory / name) for name in manifest.variations}
        for name, run in runs.items():
            # An overwrite that finished no seed leaves the previous run on disk: ignore it.
            if run.identity != manifest.variations[name]:
                run.rows, run.latents, run.warnings, run.logs = [], [], [], None
                run.stages, run.curves, run.audit, run.constant_rows = [], [], [], []
        return cls(directory, runs, manifest.published, manifest.source, manifest.failed)

    def save(self) -> None:
        """Write `study.json` to the output directory atomically."""
        identities = {name: run.identity for name, run in self.runs.items()}
        manifest = _StudyManifest(
            variations=identities, published=self.published, source=self.source, failed=self.failed
        )
        write_atomically(self.folder / STUDY, manifest.model_dump_json(indent=1).encode())

    def _repr_html_(self) -> str | None:
        return render_notebook_html(self)

    def failures(self) -> list[str]:
        """Return one error message per failed seed, prefixed by its variation name and seed."""
        return [
            f"{name}, seed {seed}: {message}"
            for name, seeds in self.failed.items()
            for seed, message in sorted(seeds.items())
        ]


def load_run(directory: str | Path) -> Result:
    """Load the single run in `directory`. Raise `InputError` if it contains a study."""
    directory = Path(directory).expanduser()
    if (directory / STUDY).exists():
        raise InputError(f"{directory} contains a study. Pass the subdirectory of one variation.")
    return Result.load(directory)
