"""The `[slurm]` recipe table."""

import re
from typing import Annotated

from pydantic import AfterValidator, Field, field_validator

from ..config.models import Config
from ..utils.errors import SettingError

_OPTION_TO_KEY = {
    "partition": "partition",
    "account": "account",
    "time": "minutes",
    "cpus-per-task": "cpus",
    "gpus-per-node": "gpus",
    "mem": "memory_gb",
}
# These options would duplicate a job or break its monitoring.
_RESERVED_OPTIONS = {
    *("array", "nodes", "ntasks", "ntasks-per-node", "clusters", "wrap", "wait", "test-only"),
    *("job-name", "output", "error", "open-mode", "signal", "chdir", "parsable", "quiet"),
}


def _check_directive(text: str) -> str:
    if not text.isprintable() or re.search(r"['\\]", text):
        raise ValueError("sbatch needs one line, with no apostrophe or backslash")
    return text


Directive = Annotated[str, Field(min_length=1, max_length=1000), AfterValidator(_check_directive)]


class SlurmConfig(Config):
    """The Slurm resources and sbatch options of each seed's job."""

    partition: Directive | None = Field(default=None, description="Default: the cluster's default.")
    account: Directive | None = Field(default=None, description="The account to charge.")
    minutes: int = Field(
        default=240, ge=5, le=525_600, description="Job time limit, after which it is requeued."
    )
    requeues: int = Field(
        default=20, ge=0, le=10_000, description="Maximum requeues after reaching the time limit."
    )
    cpus: int | None = Field(
        default=None, ge=1, le=4096, description="CPUs per job. Default: `threads`."
    )
    gpus: int = Field(default=0, ge=0, le=64, description="GPUs per job. A seed uses one.")
    memory_gb: float | None = Field(
        default=None, ge=0.1, le=1e6, description="Memory per job. Default: the cluster's default."
    )
    jobs: int = Field(
        default=100, ge=1, le=10_000, description="Maximum number of queued or running jobs."
    )
    options: dict[str, Directive | int | bool] = Field(
        default={},
        max_length=100,
        description='Additional sbatch options by long name, as in `{ qos = "low" }`.',
    )
    setup: list[str] = Field(
        default=[], max_length=1000, description="Bash commands that each job runs first."
    )

    def list_controlled_options(self) -> list[str]:
        """List the sbatch options that this table sets or that modalbridge reserves."""
        options = [option for option, key in _OPTION_TO_KEY.items() if getattr(self, key)]
        return [*options, *self.options, *_RESERVED_OPTIONS]

    @field_validator("options")
    @classmethod
    def _validate_options(cls, options: dict[str, str | int]) -> dict[str, str | int]:
        for name in options:
            if not re.fullmatch(r"[a-z]+(-[a-z]+)*", name):
                raise SettingError(name, "not an option's long name. Write it as in mail-type.")
            if name in _OPTION_TO_KEY:
                raise SettingError(name, f"set slurm.{_OPTION_TO_KEY[name]} instead.")
            if name in _RESERVED_OPTIONS:
                raise SettingError(name, "modalbridge reserves this option. Remove it.")
        return options
