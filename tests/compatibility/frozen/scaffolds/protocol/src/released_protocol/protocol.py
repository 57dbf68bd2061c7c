"""The plan for one seed. Each stage reads only the modalities that it is given."""

import modalbridge as mb

from . import ReleasedProtocolConfig


class ReleasedProtocolProtocol(mb.TransferProtocol):
    config: ReleasedProtocolConfig

    def run(self, trial: mb.Trial) -> None:
        train, names = self.config.train, sorted(trial.recipe.modalities)
        perception = trial.train_encoder(trial.collect(names))
        policy = trial.train_agent(perception, train)
        trial.save(policy)

        tests = [[name for name in names if name != lost] for lost in names]
        tests = [test for test in tests if test] + [names] * self.config.complete
        conditions = [mb.Condition(trial.method, policy, train, test) for test in tests]
        trial.evaluate(conditions + trial.controls(perception, tests))
