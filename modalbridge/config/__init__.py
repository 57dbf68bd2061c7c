"""Config base classes, sensor and action specs, and the plugin registry. Imports no torch."""
