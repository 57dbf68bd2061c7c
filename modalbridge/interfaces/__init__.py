"""Base classes that define the contract of each plugin kind."""
