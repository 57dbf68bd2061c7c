"""The built-in agents: DQN, DDPG, TD3, SAC, PPO and behavior cloning."""

TAPE_SAFE = True
TAPE_SAFE_DEPENDENCIES = "tianshou", "gymnasium"  # The algorithms' bases and action spaces.
