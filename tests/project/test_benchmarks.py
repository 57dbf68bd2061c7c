import os
import re
import subprocess
import sys
from dataclasses import replace
from importlib import import_module

import numpy as np
import pytest
import torch

import modalbridge as mb
from modalbridge.recipes.builders import build_modalities
from tests.support.toys import ROOT, run_python


@pytest.fixture(autouse=True)
def _benchmarks_on_path(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)


def import_baseline_module(name):
    return import_module(f"benchmarks.baselines.{name}")


def save_untrained_run(recipe, directory):
    modalities, world = build_modalities(recipe, recipe.policy_modalities), recipe.world.build(8)
    mb.fit_scaling(modalities, mb.collect_pairs(world, modalities, mb.DataConfig(pairs=100)))
    perception = mb.Perception(recipe.encoder.build(modalities))
    perception.sensor_specs = recipe.get_sensor_specs(recipe.policy_modalities)
    agent = recipe.agent.build(perception.inputs, world.spec.actions)
    mb.Policy(perception, agent, world.spec).save(directory / "seed-0/policy")
    return {"run": directory / "seed-0"}


def test_sb3_adapter_transitions_match_replay_buffer(tmp_path):
    env_count, agent_steps = 4, 150
    overrides = {
        "steps": env_count * agent_steps,
        "worlds": env_count,
        "warm_up": 0,
        "latent_noise": 0,
    }
    overrides |= {"precision": "float32", "normalize_rewards": False}
    recipe = mb.Recipe.load("quick", {f"agent.{key}": value for key, value in overrides.items()})
    files, replays = save_untrained_run(recipe, tmp_path), []
    perception, world = mb.load_encoder(files["run"]), recipe.world.build(env_count)
    agent = recipe.agent.build(perception.inputs, world.spec.actions)
    agent.learn = lambda replay, *_: replays.append(replay) or {}
    mb.train_agent(agent, world, perception, ["image"], seed=3)
    expected = replays[-1].sequences(replays[-1].latest(agent_steps))
    assert expected.ended.sum() >= 2
    assert expected.reward.any()

    env = import_baseline_module("sb3_baseline").VecEnvAdapter(
        import_baseline_module("shared").LatentWorld(recipe, 3, files)
    )
    latents = env.reset()
    for t in range(agent_steps):
        np.testing.assert_allclose(latents, expected.latent[:, t], atol=1e-4)
        latents, reward, dones, infos = env.step(expected.action[:, t].numpy())
        next_latents = [x.get("terminal_observation", latents[i]) for i, x in enumerate(infos)]
        truncated = torch.tensor([bool(info.get("TimeLimit.truncated")) for info in infos])
        np.testing.assert_allclose(next_latents, expected.next_latent[:, t], atol=1e-4)
        np.testing.assert_allclose(reward, expected.reward[:, t])
        assert dones.tolist() == expected.ended[:, t].tolist()
        assert truncated.tolist() == (expected.ended & ~expected.terminated)[:, t].tolist()


def test_update_counts_match_recipe_and_unequal_workloads_are_rejected(tmp_path):
    options = import_module("benchmarks.options")
    comparison, compare = (
        import_baseline_module("catalog").COMPARISONS["dqn-sb3"],
        import_baseline_module("compare"),
    )
    recipe = comparison.build_workload(2).recipe
    files, tiny_options = (
        save_untrained_run(recipe, tmp_path),
        options.Options(size=1e-6, threads=1),
    )
    timings = {
        implementation: compare.time_training("dqn-sb3", implementation, 0, tiny_options, files)
        for implementation in ("ours-float32", "sb3")
    }
    timings["ours"] = timing = timings.pop("ours-float32")
    config = recipe.agent.config
    agent = recipe.agent.build(
        mb.Inputs(recipe.encoder.config.latent_dim), recipe.world_spec.actions
    )
    assert timing.updates == (config.steps - config.warm_up) / config.update_every
    assert timing.parameters == sum(p.numel() for p in agent.actor.parameters())
    compare.check_equal_work(comparison, timings)
    for change in ({"updates": timing.updates - 1}, {"parameters": timing.parameters + 1}):
        with pytest.raises(options.BenchmarkError, match="Unequal workloads"):
            compare.check_equal_work(
                comparison, timings | {"sb3": replace(timings["sb3"], **change)}
            )


def test_update_counter_counts_optimizer_steps_only_inside_context():
    updates = import_baseline_module("update_counter").UpdateCounter()
    actor, critic, unused = torch.nn.Linear(3, 2), torch.nn.Linear(2, 1), torch.nn.Linear(5, 5)
    actor_optimizer = torch.optim.SGD([*actor.parameters(), *unused.parameters()])
    critic_optimizer = torch.optim.SGD(critic.parameters())
    critic(actor(torch.ones(3))).backward()
    with updates.watch_optimizers():
        for optimizer in [actor_optimizer, critic_optimizer] * 3:
            optimizer.step()
    actor_optimizer.step()
    assert (updates.count, updates.parameters) == (3, (3 * 2 + 2) + (2 * 1 + 1))

    with updates.watch_optimizers():
        actor_optimizer.step()
    with pytest.raises(import_module("benchmarks.options").BenchmarkError, match=r"\[3, 4\]"):
        _ = updates.count


def test_benchmarks_do_not_patch_libraries_or_use_private_torch_apis():
    pattern = re.compile(r"unittest\.mock|sys\.modules|setattr\(|torch\._")
    files = (ROOT / "benchmarks").rglob("*.py")
    assert [file.name for file in files if pattern.search(file.read_text())] == []


def test_call_function_runs_in_subprocess():
    processes = import_module("benchmarks.processes")
    assert processes.call_function("os:getppid").value == os.getpid()
    with pytest.raises(processes.BenchmarkError, match="ValueError"):
        processes.call_function("math:sqrt", -1)


def test_parent_process_does_not_import_torch():
    code = "import sys, benchmarks.__main__; print('torch' in sys.modules)"
    assert run_python(code, cwd=ROOT) == "False"


def test_cli_times_feature_and_rejects_unknown_name():
    def run_benchmarks(*arguments):
        command = [sys.executable, "-m", "benchmarks", *arguments]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)

    result = run_benchmarks("validate", "--only", "small")
    assert result.returncode == 0, result.stderr
    assert re.search(r"validate: [\d.]+ s", result.stdout)
    rejected = run_benchmarks("dqn-sb")
    assert rejected.returncode == 2
    assert "dqn-sb3" in rejected.stderr
