"""Wrappers around worlds and sensors: multitask, retries and fault injection."""
