"""Torch layers, optimizers, devices and threads."""
