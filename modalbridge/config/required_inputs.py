"""The sets of modalities on which a policy can act."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class RequiredInputs:
    """A policy needs every modality in `all_of`, and one in `any_of` unless that is empty."""

    all_of: Sequence[str] = ()
    any_of: Sequence[str] = ()

    def is_met_by(self, modalities: Collection[str]) -> bool:
        """Return whether a policy can act on `modalities`."""
        has_any = not self.any_of or any(name in modalities for name in self.any_of)
        return has_any and all(name in modalities for name in self.all_of)

    def __str__(self) -> str:
        alternatives = " or ".join(self.any_of)
        is_ambiguous = self.all_of and len(self.any_of) > 1
        last = f"either {alternatives}" if is_ambiguous else alternatives
        return " and ".join(filter(None, [*self.all_of, last]))


def infer_context(train: Collection[str], tests: Sequence[Collection[str]]) -> list[str]:
    """Return the modalities that are in `train` and in all `tests`, if they can be context.

    They cannot if a set has no other modality, because the policy must act on that set.
    """
    common = set(train).intersection(*tests)
    return sorted(common) if all(set(names) > common for names in [train, *tests]) else []
