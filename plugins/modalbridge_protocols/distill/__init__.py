"""The `distill` protocol."""

from collections.abc import Collection, Mapping
from typing import Any, Literal

from pydantic import Field

import modalbridge as mb

from ..config import RefitConfig

MIN_ROUND_FRAMES = 100


class DistillConfig(RefitConfig):
    """Train one student on every `test` subset from a teacher's labels (DAgger). Not zero-shot."""

    teacher: mb.TeacherConfig | None = Field(
        default=None,
        description="A saved run, Python callable, Stable-Baselines3 model or ONNX file. Default: "
        "`[agent]`, trained on `train` as in `zero_shot`.",
    )
    student: dict[str, Any] = Field(
        default={}, description="The student's agent table. Its `type` defaults to `bc`."
    )
    start: Literal["latent", "scratch"] = Field(
        default="latent",
        description="The student's initial encoder: the shared latent's, or random weights.",
    )
    frames: int = Field(
        default=50_000, ge=1, le=10**9, description="Env steps to record and label, in all rounds."
    )
    rounds: int = Field(
        default=5,
        ge=1,
        le=100,
        description="Rounds of labeling and training. The teacher acts in the first.",
    )
    random_share: float = Field(
        default=0.05, ge=0, le=1, description="Fraction of random actions during labeling."
    )
    temperature: float = Field(
        default=0.3,
        ge=0,
        le=1000,
        description="Softmax temperature of a teacher's Q-values, relative to their mean spread. "
        "0 uses only the actions of any teacher.",
    )
    label_pairs: bool = Field(
        default=False, description="Also label the encoder's pairs, and train on them."
    )
    validation_episodes: int = Field(
        default=10,
        ge=0,
        le=10**7,
        description="Episodes per `test` subset after each round, for the learning curve.",
    )
    finetune: mb.FinetuneConfig | None = Field(
        default=None, description="RL fine-tuning after the last round. Default: none."
    )

    @property
    def trains_agent(self) -> bool:
        """Whether `[agent]` is the teacher."""
        return self.teacher is None

    @property
    def pretrains_memory(self) -> bool:
        """Whether `[agent]` is the teacher, which gets a memory that has losses of its own."""
        return self.trains_agent

    @property
    def student_table(self) -> Mapping[str, Any]:
        """`student`, with its default `type`."""
        return {"type": "bc", **self.student}

    def check(self, modalities: Collection[str]) -> None:
        """Also require enough `frames` for `rounds`."""
        super().check(modalities)
        if self.frames < (minimum := MIN_ROUND_FRAMES * self.rounds):
            problem = f"{self.rounds} rounds need at least {minimum:,}. Raise it, or lower rounds."
            raise mb.SettingError("frames", problem)

    def check_recipe(self, recipe: mb.Recipe) -> None:
        """Raise `SettingError` if `label_pairs` or `finetune` does not suit `recipe`."""
        if self.label_pairs and (self.teacher or recipe.agent_memory or self.start == "scratch"):
            raise mb.SettingError(
                "label_pairs",
                'it requires start = "latent", and [agent] as a teacher without a memory, because '
                "pairs hold only that encoder's features. Set it to false.",
            )
        if self.finetune and self.finetune.worlds < (task_count := len(recipe.tasks)):
            raise mb.SettingError("finetune.worlds", f"use at least {task_count}, one per task.")


@mb.hookimpl
def register_protocols(register: mb.Register) -> None:
    """Register the `distill` protocol."""
    register("distill", DistillConfig, f"{__name__}.protocol:Distill")
