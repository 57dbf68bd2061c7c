"""Policy inference, from raw observations to actions, and policy serialization."""
