from modalbridge.testing import check

check("mine.py:Mine", {"latent_dim": 8})
check("vector", sensor=mb.SensorSpec(shape=(4, 2), dtype="float32"))
