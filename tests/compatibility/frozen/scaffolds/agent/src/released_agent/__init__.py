"""The `released_agent` agent: its settings and its hook."""

from pydantic import Field

import modalbridge as mb


class ReleasedAgentConfig(mb.AgentConfig):
    """Plain deep Q-learning, for discrete actions."""

    hidden: mb.Layers = Field(default=[256, 256], description="Widths of the network's layers.")
    learning_rate: float = Field(default=1e-3, gt=0, le=1, description="Adam's rate.")
    batch_size: mb.BatchSize = Field(default=512, description="Decisions in each update.")
    n_step: int = Field(default=5, ge=1, description="Decisions summed in each target.")
    discount: float = Field(default=0.99, ge=0, le=1, description="For each decision.")
    tau: float = Field(default=0.05, gt=0, le=1, description="How far the target moves each time.")
    epsilon: float = Field(default=0.05, ge=0, le=1, description="The last chance of exploring.")

    def check(self, actions: mb.ActionSpec) -> None:
        if actions.kind != "discrete":
            raise mb.SettingError("type", "this agent needs discrete actions. Choose another.")


@mb.hookimpl
def register_agents(register: mb.Register) -> None:
    target = f"{__name__}.agent:ReleasedAgentAgent"
    register("released_agent", ReleasedAgentConfig, target)
