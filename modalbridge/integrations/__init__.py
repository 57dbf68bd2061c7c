"""Adapters for other RL libraries."""
