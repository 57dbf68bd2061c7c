"""Recipe loading, validation and JSON Schema generation."""
