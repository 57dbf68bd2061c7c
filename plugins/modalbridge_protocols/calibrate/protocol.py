"""Calibration of other modalities to a trained policy."""

import modalbridge as mb

from . import CalibrateConfig


class Calibrate(mb.TransferProtocol):
    """Keeps the agent and the latent of `train` frozen. The refit uses no reward."""

    config: CalibrateConfig

    def run(self, trial: mb.Trial) -> None:
        """Train a policy, refit the encoder on on-policy pairs, and evaluate."""
        config, train = self.config, self.config.train
        trial.check_disk_space("protocol.pairs", config.pairs)
        perception = trial.train_encoder()
        original = trial.train_agent(perception, train)
        pairs = trial.collect_with_policy(original, train, config.pairs, config.random_share)
        refitted = trial.refit(perception, pairs, train, config.steps, config.learning_rate)
        policy = trial.replace_encoder(original, refitted)
        trial.save(policy)

        tests = config.get_test_sets(trial.recipe.modalities)
        conditions = [mb.Condition(trial.method, policy, train, test) for test in tests]
        if config.controls:
            conditions += [mb.Condition("uncalibrated", original, train, test) for test in tests]
        trial.evaluate(conditions + trial.controls(perception, tests))
