"""Contract tests for plugins, as run by `modalbridge check`."""

from .checking import check, examine
from .rules import ContractError, Report, Verdict

__all__ = ["ContractError", "Report", "Verdict", "check", "examine"]
