"""Zero-shot transfer, as in Silva et al., "Playing Games in the Dark" (AAMAS 2020)."""

import modalbridge as mb

from . import ZeroShotConfig


class ZeroShot(mb.TransferProtocol):
    """Reads modalities outside `train` only for the reward-free pairs and for evaluation."""

    config: ZeroShotConfig

    def run(self, trial: mb.Trial) -> None:
        """Train the encoder and a policy on `train`, and evaluate on each test subset."""
        train, tests = self.config.train, self.config.get_test_sets(trial.recipe.modalities)
        perception = trial.train_encoder()
        refitted = None
        if steps := self.config.refit_steps:
            pairs = trial.collect(trial.recipe.modalities)
            refitted = trial.refit(perception, pairs, train, steps, self.config.refit_rate)
        # A refit preserves the latent of `train`, so all refit settings share one cached agent.
        policy = trial.train_agent(perception, train)
        if refitted:
            policy = trial.replace_encoder(policy, refitted)
        trial.save(policy)

        conditions = [mb.Condition(trial.method, policy, train, test) for test in tests]
        if self.config.unaligned:
            control = trial.train_agent(trial.train_encoder(paired=False), train)
            conditions += [mb.Condition("unaligned", control, train, test) for test in tests]
        trial.evaluate(conditions + trial.controls(perception, tests))
