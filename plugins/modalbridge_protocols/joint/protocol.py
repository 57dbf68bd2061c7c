"""Joint optimization of the RL loss and a memory's auxiliary losses."""

import modalbridge as mb

from ..observation_pipeline import train_observation_pipeline
from . import JointConfig


class Joint(mb.TransferProtocol):
    """Zero-shot if the recipe has an encoder: agent training reads only the `train` modalities."""

    config: JointConfig

    def run(self, trial: mb.Trial) -> None:
        """Train the memory and the agent on `train`, and evaluate on each test subset."""
        train, tests = self.config.train, self.config.get_test_sets(trial.recipe.modalities)
        pipeline = train_observation_pipeline(trial, train)
        policy = trial.train_agent(pipeline, train)
        trial.save(policy)
        conditions = [mb.Condition(trial.method, policy, train, test) for test in tests]
        trial.evaluate(conditions + trial.controls(pipeline, tests))
