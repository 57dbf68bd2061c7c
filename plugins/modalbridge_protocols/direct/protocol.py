"""Reinforcement learning from raw sensors."""

import modalbridge as mb


class Direct(mb.TransferProtocol):
    """Uses the pairs only to fit each modality's scaling. The RL loss alone trains the trunks."""

    def run(self, trial: mb.Trial) -> None:
        """Fit the scaling, then train and evaluate a policy on the `train` modalities."""
        train = self.config.train
        pipeline = trial.fit_scaling(trial.collect(train))
        policy = trial.train_agent(pipeline, train)
        trial.save(policy)
        condition = mb.Condition(trial.method, policy, train, train)
        trial.evaluate([condition, *trial.controls(pipeline, [train])])
