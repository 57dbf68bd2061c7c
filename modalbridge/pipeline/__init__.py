"""The cached stages from which a protocol builds one seed of a recipe."""
