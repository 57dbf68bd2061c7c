"""Recurrent memories in training and inference, and multitask suites."""

import runpy
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from ale_py import roms
from minigrid.wrappers import RGBImgPartialObsWrapper

import modalbridge as mb
from modalbridge.recipes.builders import build_modalities
from modalbridge.recipes.files import find_recipe, read_draft
from modalbridge.reporting.files import write_report
from modalbridge_agents.ppo.networks import TaskCritic
from tests.support.toys import (
    ROOT,
    CounterConfig,
    CounterWorld,
    IdentityEncoder,
    ScriptedAgent,
    create_registry,
    make_signpost_recipe,
)

SHORT_CORRIDOR = {"world.length": 3, "protocol.episodes": 200, "protocol.controls": False}
DQN_TABLE = {"type": "dqn", "hidden": [32], "worlds": 32, "warm_up": 500, "batch_size": 128}


class JointConfig(mb.AgentConfig):
    trains_jointly = True


class CumulativeSumMemory(mb.Memory):
    """The state is [weight * sum of the episode's inputs, previous action]."""

    size = 2

    def __init__(self, actions, length=4):
        super().__init__(
            mb.MemoryConfig(length=length, precision="float32", max_gradient=1e9),
            mb.Inputs(1),
            actions,
        )
        self.weight = torch.nn.Parameter(torch.ones(()))

    def forward(self, history, state):
        states = []
        for t, start in enumerate(history.starts.T):
            total = state[:, 0] * ~start + self.weight * history.inputs[:, t, 0]
            state = torch.stack([total, history.previous_actions[:, t] * ~start], dim=1)
            states.append(state)
        return torch.stack(states, dim=1)


def train_on_counter(jointly, steps=40, size=500):
    """Train with constant action 2, while environment 0 counts 0 to 7, then 100 to 107."""
    world = CounterWorld(CounterConfig(ending="truncated"))
    agent = ScriptedAgent(world.spec.actions, lambda z: torch.full((len(z),), 2), steps)
    agent.config = JointConfig(steps=steps, replay_size=size, precision="float32")
    memory, perception = CumulativeSumMemory(world.spec.actions), mb.Perception(IdentityEncoder(1))
    policy = mb.train_agent(agent, world, perception, ["count"], memory=memory, jointly=jointly)
    return policy, agent.replay, memory


@pytest.mark.parametrize("jointly", [False, True])
def test_hidden_state_resets_and_truncation_keeps_final_state(jointly):
    stored = train_on_counter(jointly)[1].sequences(np.arange(5, 9)[None])
    assert stored.latent[0].tolist() == [[15, 2], [21, 2], [100, 0], [201, 2]]
    assert stored.next_latent[0, :, 0].tolist() == [21, 28, 201, 303]


@pytest.mark.parametrize("size", [500, 11, 40])
def test_unrolled_states_match_collected_states_after_wraparound(size):
    _, replay, memory = train_on_counter(True, size=size)
    memory.config = memory.config.model_copy(update={"learning_rate": 0.0})
    stored = replay.get_transitions(np.arange(len(replay)), 1, 1.0)
    next_states = dict(zip(stored.latent[:, 0].tolist(), stored.next_latent.tolist(), strict=True))
    with replay.sampling(400, 1, 0.5, np.random.default_rng(0)) as sample:
        sample.latent.sum().backward()
    assert sample.next_latent.tolist() == [next_states[x] for x in sample.latent[:, 0].tolist()]
    with replay.sampling(400, 3, 0.5, np.random.default_rng(0)) as sample:
        sample.latent.sum().backward()
    steps = (-sample.bootstrap.log2()).round().long()
    assert set(steps.tolist()) == {1, 2, 3}
    assert sample.reward.tolist() == (-2 + 2 * sample.bootstrap).tolist()
    for state, count, end in zip(
        sample.latent[:, 0].tolist(), steps, sample.next_latent, strict=True
    ):
        for _ in range(count):
            state = next_states[state][0]  # noqa: PLW2901
        assert state == end[0]


def test_agent_and_memory_gradients_share_one_optimizer_step():
    _, replay, memory = train_on_counter(True)
    memory.losses = lambda history, states: {"own": 1000 * memory.weight}
    with replay.learning_from(np.arange(3)[None]) as states:
        (10 * states[0, :, 0].sum()).backward()
    assert memory.weight.grad == 1000 + 10 * (0 + 1 + 3)
    assert memory.weight < 1


def test_policy_steps_memory_once_per_agent_step_with_input():
    policy, _, memory = train_on_counter(False)
    policy = mb.Policy(policy.controller.perception, policy.agent, policy.spec, 2, memory=memory)
    policy, sums = policy.with_fallback(safe_action=0), []
    for observation in ([1], [10], None, [100], [1000], "reset", [7]):
        policy.reset() if observation == "reset" else policy.act({"count": observation})
        sums.append(policy._state["memory"][0, 0].item())
    assert sums == [1, 1, 1, 101, 101, 0, 7]


@pytest.mark.parametrize(
    "agent",
    [{"steps": 30_000}, DQN_TABLE | {"steps": 15_000, "update_every": 32}],
    ids=["ppo", "dqn"],
)
def test_recurrent_agent_solves_corridor_after_saving_and_export(agent):
    settings = SHORT_CORRIDOR | {f"agent.{key}": value for key, value in agent.items()}
    result = mb.run(mb.Recipe.load("corridor_memory", settings), "run", progress=False)
    assert result.rows[0]["win_rate"] >= 0.9
    policies = [mb.Policy.load("run/seed-0/policy")]
    if "type" not in agent:
        onnx_policy_class = runpy.run_path(str(ROOT / "examples/onnx_player.py"))["OnnxPlayer"]
        policies.append(onnx_policy_class(mb.export_onnx(policies[0], "policy.onnx")))
    env = mb.make_env("corridor", length=3)
    for seed in range(12):
        observations, ended = env.reset(seed=seed)[0], False
        for policy in policies:
            policy.reset()
        while not ended:
            (action,) = {int(policy.act(observations)) for policy in policies}
            observations, reward, ended, _, _ = env.step(action)
        assert reward == 1


def test_corridor_win_rate_is_chance_without_memory():
    recipe = mb.Recipe.load("corridor_direct", SHORT_CORRIDOR | {"agent.steps": 30_000})
    result = mb.run(recipe, progress=False)
    assert result.rows[0]["win_rate"] == pytest.approx(0.5, abs=0.1)


def test_ppo_learns_continuous_actions():
    class TargetActionWorld(CounterWorld):
        def step(self, rows, actions):
            ended = np.ones(len(rows), bool)
            return mb.Outcome(-np.abs(actions - [4, 0]).sum(axis=1), ended, ~ended)

    world, plugin = (
        TargetActionWorld(CounterConfig(continuous=True), 32),
        create_registry().get("agent", "ppo"),
    )
    config = plugin.config(steps=10_000, worlds=32, horizon=4, learning_rate=0.01, hidden=[8])
    agent = plugin.load()(config, mb.Inputs(1), world.spec.actions)
    policy = mb.train_agent(agent, world, mb.Perception(IdentityEncoder(1)), ["count"])
    assert policy.act({"count": [1000]}) == pytest.approx([4, 0], abs=0.3)


@pytest.mark.parametrize("protocol", ["zero_shot", "joint"])
def test_latent_memory_transfers_to_other_sensor(protocol):
    memory = {"type": "pbl", "size": 16, "steps": 5, "length": 4, "horizon": 2, "batch_size": 16}
    protocol_table = {"type": protocol, "controls": False, "episodes": 30}
    result = mb.run(make_signpost_recipe(memory=memory, protocol=protocol_table), progress=False)
    assert [(record["method"], record["win_rate"]) for record in result.rows] == [
        ("avae+pbl+dqn", 1)
    ]
    assert ("memory" in [stage.name for stage in result.stages]) == (protocol == "zero_shot")


def test_memory_pretraining_ignores_test_sensor():
    def pretrain_weights(noise):
        torch.manual_seed(0)
        recipe = make_signpost_recipe(
            memory={"type": "pbl", "steps": 3, "length": 2, "horizon": 1, "batch_size": 16}
        )
        modalities = build_modalities(recipe, recipe.modalities)
        pairs = mb.collect_pairs(recipe.world.build(2), modalities, recipe.data)
        pairs.features["voice"] += noise
        perception = mb.Perception(recipe.encoder.build(modalities))
        memory = recipe.memory.build(perception.inputs, recipe.world_spec.actions)
        mb.train_memory(memory, perception, pairs, ["sign"])
        return torch.cat([x.flatten() for x in memory.parameters()])

    assert torch.equal(pretrain_weights(0), pretrain_weights(np.nan))


@pytest.mark.parametrize(
    ("recipe", "overrides", "message"),
    [
        (
            "pendulum_avae_ddpg",
            {"protocol": {"type": "joint", "train": ["image"]}, "memory.type": "pbl"},
            r"agent.type: .*cannot train jointly.*\(dqn, ppo\)",
        ),
        (
            "quick",
            {"protocol": {"type": "joint", "train": ["image"]}},
            "memory.type: expected a string",
        ),
        ("quick", {"memory.type": "gru"}, "no loss of its own"),
        ("quick", {"memory.type": "pixel_control"}, "needs raw observations"),
        ("corridor_memory", {"tasks.a": {}, "tasks.b.doors": 3}, "tasks.b: .*differ in actions"),
        ("minigrid_pbl", {"tasks.fetch.tile": 8}, "tasks.fetch: .*differ in sensor 'image'"),
        ("corridor_memory", {"tasks.a": {}, "only_tasks": ["b"]}, "no task 'b'"),
        (
            "corridor_memory",
            {"tasks.a.reference": {"random": 0, "best": 1}, "tasks.b": {}},
            "tasks.b: no `reference`",
        ),
        ("corridor_memory", {"tasks.a": {}, "tasks.b": {}, "agent.worlds": 1}, "at least 2"),
        ("minigrid_pbl", {"agent.horizon": 20}, "predicts 20 agent.* windows of 20"),
        ("room_probe", {"memory.length": 3}, "predicts 3 agent.* windows of 3"),
        ("room_probe", {"memory.length": 900, "data.pairs": 1000}, "memory.length: .* >= 1,800"),
        ("room_probe", {"protocol.sensor": "image"}, r"no integer sensor 'image' of shape \[2\]"),
    ],
)
def test_invalid_memory_or_task_settings_are_rejected(recipe, overrides, message):
    with pytest.raises(mb.RecipeError, match=message):
        mb.Recipe.load(recipe, overrides)


def test_memory_pretraining_rejects_logs_without_actions():
    np.savez("log", view=np.zeros((200, 4)))
    with pytest.raises(mb.RecipeError, match=r"data.path: .*'actions'"):
        mb.Recipe.load("corridor_direct", {"memory.type": "pbl", "data.path": "log.npz"})


def test_memory_receives_executed_action_when_policy_is_overridden():
    policy, world = train_on_counter(False)[0], CounterWorld()
    received_actions, step = [], policy.controller.memory.step
    policy.controller.memory.step = lambda *args: (
        received_actions.append(int(args[1])) or step(*args)
    )
    modalities, driver = dict(policy.modalities.items()), mb.Driver(policy, ["count"], 1.0)
    mb.collect_pairs(world, modalities, mb.DataConfig(pairs=100), driver=driver)
    assert received_actions[1:8] == world.received[:7] != [2] * 7


def test_ppo_bootstraps_truncation_from_unnormalized_value_and_scales_by_task():
    plugin, actions = create_registry().get("agent", "ppo"), mb.DiscreteActions(count=2)
    config = plugin.config(worlds=2, horizon=1, hidden=[], popart_rate=0, precision="float32")
    agent, replay = plugin.load()(config, mb.Inputs(1), actions), mb.Replay(4, 2, 1, actions)
    agent.critic, replay.tasks = TaskCritic(config, agent.inputs, 2), np.arange(2)
    agent.critic.head.load_state_dict(
        {"output.weight": torch.ones(2, 1), "output.bias": torch.zeros(2)}
        | {"mean": torch.tensor([4.0, 0]), "square": torch.tensor([20.0, 100])}
    )
    # Task 0 has V = 2x + 4 and is truncated. Task 1 has V = 10x and terminates.
    flags, latents = np.array([False, True]), torch.ones(2, 1)
    replay.add(latents, torch.zeros(2).long(), -np.ones(2), flags, ~flags, 3 * latents)
    targets = agent.compute_targets(replay, [replay.latest(1)])
    assert targets["returns"].flatten().tolist() == pytest.approx([(8.9 - 4) / 2, -1 / 10])
    assert targets["advantages"].flatten().tolist() == pytest.approx([(8.9 - 6) / 2, -11 / 10])


def test_tasks_inherit_world_table_without_type():
    tables = mb.Recipe.load("corridor_memory").to_dict()
    tables |= {"world": {"length": 3}, "tasks": {"a": {"type": "corridor"}}}
    assert mb.Recipe.from_dict(tables).tasks["a"].world.config.length == 3


def test_multitask_world_assigns_envs_round_robin():
    world = mb.Recipe.load("corridor_memory", {"tasks.a": {}, "tasks.b.length": 100}).world.build(5)
    assert world.tasks.tolist() == [0, 1, 0, 1, 0]
    assert [x.frames > 100 for x in mb.evaluate_random(world, range(5))] == [0, 1, 0, 1, 0]


def test_suite_is_scored_per_task_and_overall_and_can_be_reevaluated():
    references = {"easy": (0, 0.5), "fair": (0, 1), "hard": (-1, 9)}
    overrides = {
        f"tasks.{k}.reference": {"random": a, "best": b} for k, (a, b) in references.items()
    }
    overrides |= SHORT_CORRIDOR | {
        "agent.steps": 30_000,
        "tasks.hard.length": 2,
        "protocol.episodes": 20,
    }
    result = mb.run(mb.Recipe.load("corridor_memory", overrides), "run", progress=False)
    assert {record["world"]: record["normalised"] for record in result.rows} == pytest.approx(
        {"easy": 2, "fair": 1, "hard": 0.2, "all tasks": 3.2 / 3}
    )
    assert (result.rows[-1]["capped_mean"], result.rows[-1]["median"]) == pytest.approx(
        (2.2 / 3, 1)
    )
    # Random actions score (1 + 0.5 + 0.15) / 3. Exploration keeps the curve below the test score.
    (first, initial_score), *_, (last, trained) = result.curves[0].points
    assert (first, last) == (3000, 30_000)
    assert initial_score == pytest.approx(55, abs=7)
    assert 65 < trained < 220 / 3
    write_report("run")
    assert "all tasks: capped mean (%)" in Path("run/report.md").read_text()
    reevaluated = mb.evaluate_run("run", overrides={"only_tasks": ["hard"]}, progress=False)
    assert reevaluated.rows == [result.rows[2]]


def test_every_atari_57_game_exists():
    tasks = read_draft(find_recipe("atari_pbl")).values["tasks"]
    assert len({task["game"] for task in tasks.values()} & set(roms.get_all_rom_ids())) == 57
    suite = mb.Recipe.load("atari_pbl", {"only_tasks": ["pong", "skiing"]})
    assert suite.world_spec.actions.count == 18


def test_minigrid_image_matches_upstream_wrapper():
    env = mb.make_env("minigrid", level="MiniGrid-DoorKey-6x6-v0")
    reference = RGBImgPartialObsWrapper(gymnasium.make("MiniGrid-DoorKey-6x6-v0"), tile_size=4)
    observations, expected = env.reset(seed=1)[0], reference.reset(seed=1)[0]
    for action in np.random.default_rng(0).integers(6, size=150):
        assert (observations["image"] == expected["image"]).all()
        observations, expected = env.step(action)[0], reference.step(action)[0]
    assert bytes(observations["mission"]).rstrip(b"\0").decode() == expected["mission"]
