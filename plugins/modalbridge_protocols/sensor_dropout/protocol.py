"""Training with modality dropout, for robustness to sensor failure."""

import modalbridge as mb

from . import SensorDropoutConfig


class SensorDropout(mb.TransferProtocol):
    """Drops modalities during agent training, on a frozen encoder."""

    config: SensorDropoutConfig

    def run(self, trial: mb.Trial) -> None:
        """Train the encoder, train a policy with dropout, and evaluate on each test subset."""
        config, modalities = self.config, trial.recipe.modalities
        perception = trial.train_encoder()
        dropout = mb.Dropout(chance=config.chance, frames=config.frames)
        policy = trial.train_agent(perception, config.train, dropout)
        trial.save(policy)
        tests = config.get_test_sets(modalities)
        conditions = [mb.Condition(trial.method, policy, config.train, test) for test in tests]
        trial.evaluate(conditions + trial.controls(perception, tests))
