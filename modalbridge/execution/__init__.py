"""Runs, studies, output directories and executors."""
