"""Word tokenization in tensor operations only, so that an exported policy accepts raw text."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import modalbridge as mb

from ..categorical import Categorical
from . import TextConfig

# Words are truncated to this many bytes.
WORD_BYTES = 12
PADDING, UNKNOWN = 0, 1


def _join_words(feature: Tensor) -> bytes:
    return b" ".join(bytes(word).rstrip(b"\0") for word in feature.byte().tolist()).strip()


class Text(Categorical):
    """A modality of words: runs of letters, digits and non-ASCII bytes, with A-Z lowercased."""

    config: TextConfig

    def __init__(self, config: TextConfig, sensor: mb.SensorSpec) -> None:
        super().__init__(config, sensor, [config.words], config.vocabulary + 2)
        # The word of each class. Classes 0 and 1 are PADDING and UNKNOWN.
        self.known = nn.Buffer(torch.zeros(self.classes, WORD_BYTES, dtype=torch.uint8))
        self.known[UNKNOWN, 0] = ord("?")
        folded = [
            code if code > 127 else ord(chr(code).lower()) * chr(code).isalnum()
            for code in range(256)
        ]
        self.folded = nn.Buffer(torch.tensor(folded), persistent=False)
        # Random weights hash each word, with negligible collision probability. With 41 bits
        # the hash stays below 2^53, above which onnxruntime's integer sums are inexact.
        weights = torch.randint(2**41, (WORD_BYTES,), generator=torch.Generator().manual_seed(0))
        self.weights = nn.Buffer(weights)

    def is_in_range(self, raw: Tensor) -> Tensor:
        """Return a mask [batch] of the texts in `raw` that have at most `config.words` words."""
        return self._count_words(raw) <= self.config.words

    def check(self, raw: Tensor) -> None:
        """Raise InputError if a text in `raw` has more than `config.words` words."""
        if not self.is_in_range(raw).all():
            count = int(self._count_words(raw).max())
            raise mb.InputError(
                f"A text has {count} words, over the limit of {self.config.words}. Increase the "
                "modality's `words`."
            )

    def features(self, raw: Tensor) -> Tensor:
        """Split the bytes in `raw` into zero-padded words, uint8 [batch, words, WORD_BYTES]."""
        letters, starts = self._find_word_starts(raw)
        positions = torch.arange(raw.shape[1], device=raw.device).expand_as(letters)
        word = starts.long().cumsum(dim=1)  # 1-based word index.
        word_starts = torch.zeros_like(F.pad(word, (1, 0))).scatter_add(1, word, positions * starts)
        offset, size = positions - word_starts.gather(1, word), self.config.words * WORD_BYTES
        valid = (letters > 0) & (offset < WORD_BYTES) & (word <= self.config.words)
        target = torch.where(valid, (word - 1) * WORD_BYTES + offset, size)
        output = letters.new_zeros(raw.shape[0], size + 1).scatter_add(1, target, letters)
        return torch.unflatten(output[:, :size], 1, (-1, WORD_BYTES)).to(torch.uint8)

    def fit(self, features: Tensor) -> None:
        """Set the vocabulary to the most frequent words in `features`."""
        words = features.flatten(0, 1)
        words, counts = words[words[:, 0] > 0].unique(dim=0, return_counts=True)
        top_words = words[counts.argsort(descending=True, stable=True)[: self.config.vocabulary]]
        self.known[2:] = F.pad(top_words, (0, 0, 0, self.config.vocabulary - len(top_words)))

    def to_indices(self, frames: Tensor) -> Tensor:
        """Look up each word of `frames` in the vocabulary, with UNKNOWN for missing words."""
        hashes, known = ((x.long() * self.weights).sum(dim=-1) for x in (frames, self.known))
        matches = (hashes[..., None] == known).int()
        # Unused classes also match padding, and argmax picks the first match.
        return torch.where(matches.sum(dim=-1) > 0, matches.argmax(dim=-1), UNKNOWN)

    def from_indices(self, indices: Tensor) -> Tensor:
        """Return the bytes of the vocabulary words at `indices`."""
        return self.known[indices]

    def to_file(self, features: Tensor) -> tuple[str, bytes]:
        """Encode the sequence `features` as a text file with one line per frame."""
        return ".txt", b"".join(_join_words(feature) + b"\n" for feature in features)

    def preview(self, feature: Tensor) -> str:
        """Decode one `feature` to a string."""
        return _join_words(feature).decode(errors="replace")

    def _count_words(self, raw: Tensor) -> Tensor:
        return self._find_word_starts(raw)[1].long().sum(dim=1)

    def _find_word_starts(self, raw: Tensor) -> tuple[Tensor, Tensor]:
        """Return the bytes of `raw`, lowercased and 0 at separators, and a mask of word starts."""
        letters = self.folded[raw.long()]
        return letters, (letters > 0) & (F.pad(letters[:, :-1], (1, 0)) == 0)
