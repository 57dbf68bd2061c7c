"""The base class of protocol plugins."""

from abc import ABC, abstractmethod

from ..config.models import ProtocolConfig
from .trial import Trial


class TransferProtocol(ABC):
    """Defines which stages an experiment runs, and which modalities each stage may read."""

    def __init__(self, config: ProtocolConfig) -> None:
        self.config = config

    @abstractmethod
    def run(self, trial: Trial) -> None:
        """Run the experiment for one seed by calling the stage methods of `trial`."""
