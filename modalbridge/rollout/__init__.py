"""The environment loop and policy evaluation."""
