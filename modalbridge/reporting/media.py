"""The schema of report-media.json, which lets a page be rendered without loading plugins.

The field names are a stored format.
"""

from base64 import b64encode
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat

MEDIA_FILE = "report-media.json"


class _Base64Model(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")


class MediaFile(_Base64Model):
    """An embedded file. `kind` is the MIME type of `content`."""

    kind: Literal["image/gif", "image/png", "audio/wav", "text/plain"]
    content: bytes

    @property
    def uri(self) -> str:
        """The content as a base64 data URI."""
        return f"data:{self.kind};base64,{b64encode(self.content).decode()}"

    @property
    def text(self) -> str:
        """The content decoded as UTF-8, with invalid bytes replaced."""
        return self.content.decode(errors="replace")


class GenerationSample(_Base64Model):
    """Ground truth for modality `target`, and its generation from the modalities in `given`.

    Attributes:
        frames: The env steps that are shown.
        true, generated: One image per entry of `frames`, or one audio or text file for all.
        is_waveform: Whether `true` is the raw waveform rather than resynthesized from features.
    """

    target: str
    given: list[str]
    frames: list[int]
    true: list[MediaFile] = Field(min_length=1)
    generated: list[MediaFile] = Field(min_length=1)
    is_waveform: bool = False


class LatentProjection(_Base64Model):
    """A 2D PCA of each modality's latents. `share` is the explained variance ratio."""

    points: dict[str, list[tuple[FiniteFloat, FiniteFloat]]]
    share: float


class Media(_Base64Model):
    """One seed's report media. `problems` has an error message for each part that failed."""

    latents: LatentProjection | None = None
    samples: list[GenerationSample] = []
    clip: MediaFile | None = None
    problems: list[str] = []
