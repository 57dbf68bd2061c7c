"""The top-level keys of a recipe, validated before any plugin's table."""

import re
from typing import Annotated, Any

from pydantic import Field, field_validator

from ..config.faults import FallbackConfig
from ..config.models import Config, DataConfig
from ..utils.errors import SettingError
from ..utils.seeds import MAX_SEED
from .slurm_config import SlurmConfig

Table = dict[str, Any]

# The tables that select no plugin.
SETTINGS_TABLES: dict[str, type[Config]]
SETTINGS_TABLES = {"data": DataConfig, "fallback": FallbackConfig, "slurm": SlurmConfig}


def validate_table_names(tables: dict[str, Table]) -> dict[str, Table]:
    """Require the keys of `tables` to be identifiers, and unique ignoring case.

    They may contain `-` and `.`, and become parts of paths on case-insensitive file systems.
    """
    for name in tables:
        if not re.sub(r"-|(?<=\w)\.(?=\w)", "_", name).isidentifier():
            raise SettingError(
                name, "invalid name. Use an identifier, with hyphens and dots allowed."
            )
    if len({name.casefold() for name in tables}) < len(tables):
        raise SettingError("", "two names differ only in letter case. Rename one.")
    return tables


class CommonKeys(Config):
    """The top-level keys that recipes and studies share."""

    extends: str | None = Field(default=None, description="Base recipe to inherit from.")
    description: str = Field(default="", description="One line for `modalbridge recipes`.")
    seeds: list[Annotated[int, Field(ge=0, le=MAX_SEED)]] = Field(
        default=[0], min_length=1, max_length=10_000, description="One policy is trained per seed."
    )
    threads: int | None = Field(
        default=None,
        ge=1,
        le=4096,
        description="Torch threads per seed. Default: 1 in a worker or Slurm job, else all cores.",
    )
    slurm: Table = Field(default={})

    @field_validator("extends")
    @classmethod
    def _reject_extends(cls, extends: str | None) -> None:
        if extends is not None:
            raise ValueError("only a recipe file can set `extends`, so move this key to one")

    @field_validator("seeds")
    @classmethod
    def _validate_unique_seeds(cls, seeds: list[int]) -> list[int]:
        if len(set(seeds)) < len(seeds):
            raise ValueError("a repeated seed would be counted twice, so list each once")
        return seeds


class RecipeTables(CommonKeys):
    """A modalbridge recipe."""

    device: str = Field(
        default="auto",
        description="Training device: cpu, cuda or cuda:N. `auto` is cuda if available.",
    )
    world: Table = Field(default={})
    tasks: dict[str, Table] = Field(default={}, max_length=1000)
    only_tasks: list[str] = Field(default=[], description="Tasks to use. If empty, all.")
    modalities: dict[str, Table] = Field(default={}, max_length=64)
    data: Table = Field(default={})
    reader: Table = Field(default={})
    encoder: Table = Field(default={})
    memory: Table = Field(default={})
    agent: Table = Field(default={})
    protocol: Table
    fallback: Table = Field(default={})
    faults: list[Table] = Field(default=[], max_length=1000)

    _validate_names = field_validator("modalities", "tasks")(validate_table_names)

    @field_validator("device")
    @classmethod
    def _validate_device(cls, device: str) -> str:
        if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]?))?", device):
            raise ValueError('use "auto", "cpu", "cuda", or a numbered GPU such as "cuda:1"')
        return device
