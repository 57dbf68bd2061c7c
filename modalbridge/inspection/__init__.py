"""Summaries of logs in any format, and starting recipes for them. Nothing imports torch."""
