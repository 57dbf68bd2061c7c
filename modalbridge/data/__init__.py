"""Batches, paired data sets, replay buffers and offline log readers."""
