"""Readers of offline sensor logs, an alternative to collecting pairs. No torch is imported."""
