"""Exceptions, atomic writes, file format versions and seed derivation."""
