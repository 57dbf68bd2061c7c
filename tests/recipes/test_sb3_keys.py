import inspect
from pathlib import Path

import pytest

import modalbridge as mb
from modalbridge.recipes.sb3_keys import _CANDIDATES

REGISTRY = mb.Registry.installed()


def get_load_error(overrides, agent="dqn"):
    with pytest.raises(mb.RecipeError) as exc_info:
        mb.Recipe.load("quick", {"agent.type": agent, **overrides}, registry=REGISTRY)
    assert "did you mean" not in str(exc_info.value).casefold()
    return str(exc_info.value)


@pytest.mark.parametrize(
    ("agent", "name", "expected"),
    [
        ("dqn", "gamma", "agent.discount."),
        ("dqn", "buffer_size", "agent.replay_size. It counts agent steps"),
        ("dqn", "learning_starts", "agent.warm_up. It counts agent steps"),
        ("dqn", "n_envs", "agent.worlds."),
        ("dqn", "total_timesteps", "agent.steps. It counts agent steps"),
        ("dqn", "target_update_interval", "agent.target_every. It counts gradient updates"),
        ("dqn", "n_steps", "agent.n_step."),
        ("ppo", "n_steps", "agent.horizon."),
        ("ppo", "ent_coef", "agent.entropy."),
        ("sac", "ent_coef", "agent.alpha."),
        ("td3", "policy_delay", "agent.actor_every."),
        ("dqn", "seed", "`seeds`, at the top of the file"),
        ("ppo", "buffer_size", "has no counterpart for this agent"),
        ("ppo", "learning_starts", "has no counterpart for this agent"),
        ("sac", "target_update_interval", "has no counterpart for this agent"),
    ],
)
def test_sb3_name_is_mapped_to_a_key_of_the_chosen_agent(agent, name, expected):
    assert expected in get_load_error({f"agent.{name}": 1}, agent)


@pytest.mark.parametrize(
    "table", ["", "world.", "encoder.", "data.", "protocol.", "slurm.", "modalities.image."]
)
def test_sb3_name_is_recognized_in_any_table_and_letter_case(table):
    message = get_load_error({f"{table}Learning_Starts": 1})
    assert f" {table}Learning_Starts: unknown key" in message
    assert "corresponds to agent.warm_up." in message


def test_encoder_with_its_own_gamma_does_not_change_the_hint_for_the_agent():
    muse = {"encoder.type": "muse"}
    assert "agent.discount" in get_load_error(muse | {"agent.gamma": 0.9})
    assert mb.Recipe.load("quick", muse | {"encoder.gamma": 2}).encoder.config.gamma == 2
    with pytest.raises(mb.RecipeError, match="Did you mean 'gamma'"):
        mb.Recipe.load("quick", muse | {"encoder.Gamma": 2})


@pytest.mark.parametrize(
    "text",
    [
        'n_envs = 4\n[variations.a]\nrecipe = "quick"',
        '[variations.a]\nrecipe = "quick"\nn_envs = 4',
        '[variations.a]\nrecipe = "quick"\nagent.n_envs = 4',
    ],
)
def test_sb3_name_is_recognized_in_a_study_file(text):
    Path("study.toml").write_text(text)
    with pytest.raises(mb.RecipeError, match=r"n_envs: unknown key.* corresponds to agent\.worlds"):
        mb.Study.load("study.toml", registry=REGISTRY)


def test_every_candidate_is_a_key_of_a_built_in_agent():
    keys = {key for plugin in REGISTRY.list_plugins("agent") for key in plugin.config.model_fields}
    assert {key for candidates in _CANDIDATES.values() for key in candidates} <= keys


def test_every_mapped_name_is_an_argument_of_stable_baselines3():
    sb3 = pytest.importorskip("stable_baselines3")
    functions = [sb3.DQN, sb3.TD3, sb3.SAC, sb3.PPO, sb3.PPO.learn, sb3.ppo.MlpPolicy]
    functions.append(pytest.importorskip("stable_baselines3.common.env_util").make_vec_env)
    assert set(_CANDIDATES) <= {x for f in functions for x in inspect.signature(f).parameters}
