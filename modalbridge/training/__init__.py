"""Training stages as plain functions of objects, independent of recipes, registry and cache."""
