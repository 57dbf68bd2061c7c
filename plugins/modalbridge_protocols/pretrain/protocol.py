"""Encoder pretraining without a policy."""

import modalbridge as mb


class Pretrain(mb.TransferProtocol):
    """Runs only the data and encoder stages."""

    def run(self, trial: mb.Trial) -> None:
        """Train and save the encoder."""
        trial.save_encoder(trial.train_encoder())
