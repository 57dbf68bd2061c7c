"""Maps Stable-Baselines3 argument names to recipe keys, for the error about an unknown key."""

from collections.abc import Collection

_AGENT_STEP = "An agent step is world.action_repeat env steps of one environment."

# Each name has candidate `[agent]` keys, because agents differ. A note says how the units differ.
_CANDIDATES: dict[str, dict[str, str]] = {
    "gamma": {"discount": ""},
    "tau": {"tau": ""},
    "gae_lambda": {"gae_lambda": ""},
    "n_envs": {"worlds": ""},
    "total_timesteps": {"steps": f"It counts agent steps over all environments. {_AGENT_STEP}"},
    "buffer_size": {"replay_size": f"It counts agent steps. {_AGENT_STEP}"},
    "learning_starts": {"warm_up": f"It counts agent steps over all environments. {_AGENT_STEP}"},
    "train_freq": {"update_every": "It counts agent steps: train_freq * n_envs / gradient_steps."},
    "target_update_interval": {"target_every": "It counts gradient updates, not env steps."},
    "n_steps": {"horizon": f"It counts agent steps per environment. {_AGENT_STEP}", "n_step": ""},
    "n_epochs": {"epochs": ""},
    "exploration_fraction": {"epsilon_share": ""},
    "exploration_initial_eps": {"epsilon_start": ""},
    "exploration_final_eps": {"epsilon_end": ""},
    "clip_range": {"clip": ""},
    "ent_coef": {"entropy": "", "alpha": 'For "auto", set agent.tune_alpha = true.'},
    "vf_coef": {"value_weight": ""},
    "max_grad_norm": {"max_gradient": ""},
    "net_arch": {"hidden": ""},
    "activation_fn": {"activation": ""},
    "policy_kwargs": {"hidden": "It replaces net_arch."},
    "policy_delay": {"actor_every": ""},
    "action_noise": {"noise": "It is a standard deviation, for actions in [-1, 1]."},
    "target_policy_noise": {"target_noise": ""},
    "target_noise_clip": {"noise_clip": ""},
    **{name: {} for name in ("clip_range_vf", "target_kl", "target_entropy", "use_sde")},
}
_CANDIDATES["gradient_steps"] = _CANDIDATES["train_freq"]


def suggest_sb3_counterpart(name: str, agent_keys: Collection[str] | None) -> str | None:
    """Return a hint with our key for `name`, or None if it is not a Stable-Baselines3 argument.

    `name` is in lower case. `agent_keys` are the chosen agent's keys, or None if it is unknown.
    """
    prefix = f"Stable-Baselines3's {name!r}"
    if name == "seed":
        return f"{prefix} corresponds to the list `seeds`, at the top of the file."
    if (candidates := _CANDIDATES.get(name)) is None:
        return None
    if agent_keys is None and candidates:
        keys = " or ".join(f"agent.{key}" for key in candidates)
        return f"{prefix} corresponds to {keys}, if the recipe's agent has that key."
    for key, note in candidates.items():
        if key in (agent_keys or ()):
            return f"{prefix} corresponds to agent.{key}. {note}".strip()
    return f"{prefix} has no counterpart for this agent. Remove it."
