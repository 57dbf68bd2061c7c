"""The inputs and gradients of each built-in memory's losses."""

from dataclasses import replace

import pytest
import torch

import modalbridge as mb
from modalbridge.recipes.builders import build_modalities
from modalbridge_protocols.probe import ProbeConfig
from modalbridge_protocols.probe.protocol import Probe, fit_decoder
from tests.support.toys import FunctionModule, hash_weights

REGISTRY = mb.Registry.installed()
ACTIONS = mb.DiscreteActions(count=4)


@pytest.fixture(scope="module")
def room():
    """The observation pipeline and recorded pairs of a small object room."""
    recipe = mb.Recipe.load("room_probe", {"world.size": 4, "modalities.image.hidden": [32]})
    modalities = build_modalities(recipe, ["image"])
    pairs = mb.collect_pairs(recipe.world.build(16), modalities, mb.DataConfig(pairs=8000, hold=0))
    mb.fit_scaling(modalities, pairs)
    return mb.RawSenses(modalities), pairs


def build_memory(kind, pipeline, **settings):
    plugin = REGISTRY.get("memory", kind)
    defaults = {"size": 32, "precision": "float32", "length": 8, "batch_size": 128}
    return plugin.load()(plugin.config(**defaults | settings), pipeline.inputs, ACTIONS)


def make_history(room, batch_size=16, length=8):
    pipeline, pairs = room
    batch = pairs.batch(
        torch.arange(batch_size * length).reshape(batch_size, length).numpy(), {"image": 1}
    )
    inputs = pipeline.join({"image": batch.readings["image"].flatten(0, 1)})
    return mb.History(
        inputs.unflatten(0, (batch_size, length)),
        batch.previous_actions,
        batch.starts,
        batch.readings,
    )


def compute_losses(memory, history):
    return memory.losses(history, memory(history, torch.zeros(len(history.starts), memory.size)))


STATE_MODULES = {"trunk", "full_history"}
PREDICTIVE_MODULES = STATE_MODULES | {"partial_history"}


@pytest.mark.parametrize(
    ("kind", "term", "trained"),
    [
        ("pbl", "forward", PREDICTIVE_MODULES | {"predict_latent"}),
        ("pbl", "reverse", {"embed", "predict_state"}),
        ("random_projection", "forward", PREDICTIVE_MODULES | {"predict_latent"}),
        ("cpc", "contrast", PREDICTIVE_MODULES | {"embed", "judge"}),
        (
            "simcore_draw",
            "reconstruction",
            PREDICTIVE_MODULES | {"read", "begin", "encoder", "decoder", "posterior", "write"},
        ),
        ("pixel_control", "control/image", STATE_MODULES | {"heads"}),
        (
            "simcore_draw",
            "kl",
            PREDICTIVE_MODULES | {"read", "begin", "encoder", "decoder", "prior", "posterior"},
        ),
    ],
)
def test_each_loss_trains_only_expected_submodules(room, kind, term, trained):
    memory = build_memory(kind, room[0])
    compute_losses(memory, make_history(room))[term].backward()
    names = {k for k, x in memory.named_parameters() if x.grad is not None and x.grad.any()}
    assert {name.partition(".")[0] for name in names} == trained


def test_pbl_reverse_loss_maps_normalized_latent_to_raw_state(room):
    memory, history = build_memory("pbl", room[0], size=2, latent_dim=2), make_history(room, 1, 1)
    memory.embed = FunctionModule(lambda _: torch.tensor([[2.0, 0]]))
    # The prediction is (1, 2) if z is n(Z).
    memory.predict_state = FunctionModule(lambda z: z + torch.tensor([0, 2]))
    losses = memory.losses(history, torch.tensor([[[0, 4.0]]]))
    assert (losses["reverse"].item(), losses["forward"].item()) == pytest.approx((5 + 0.02, 0))


def test_pixel_control_discretizes_each_continuous_action_dimension(room):
    plugin = REGISTRY.get("memory", "pixel_control")
    box = mb.ContinuousActions(low=(0, 0), high=(1, 1))
    memory = plugin.load()(plugin.config(size=4), room[0].inputs, box)
    history = replace(
        make_history(room, 1, 2), previous_actions=torch.tensor([[[0, 0], [1.0, -0.2]]])
    )
    compute_losses(memory, history)["control/image"].backward()
    # Level 2 of the first dimension and level 1 of the second: 2 + 3 * 1.
    assert memory.heads["image"][-1].bias.grad[1:].abs().argmax() == 5


def test_pixel_control_rejects_vector_modality_with_image_shape():
    changes = {"modalities.image.type": "vector", "memory.type": "pixel_control"}
    with pytest.raises(mb.SettingError, match="not an image modality"):
        mb.run(mb.Recipe.load("room_probe", changes | {"data.pairs": 200, "protocol.pairs": 200}))


def test_probe_uses_held_out_episodes_and_groups_by_steps_since_visible():
    cells, episodes = torch.randint(4, (500,)).repeat_interleave(3), torch.arange(1500) // 3 + 1
    unseen = torch.tensor([-1, 0, 1]).repeat(500)
    # The state encodes the cell while visible, and a wrong cell afterwards in held-out episodes.
    encoded_cells = (cells + ((unseen == 1) & (episodes % 5 == 0))) % 4
    truth = torch.stack([cells, unseen], dim=1).numpy()
    pairs = mb.Pairs({}, {}, cells.numpy(), (unseen == -1).numpy(), truth)
    probe = Probe(ProbeConfig(train=["a"], steps=200, unseen=[0, 1, 2]))
    visible_loss, corrupted_loss, empty_loss = probe._compute_test_losses(
        torch.eye(4)[encoded_cells], pairs, mb.Monitor()
    )
    assert visible_loss < 0.05
    assert corrupted_loss > 3
    assert empty_loss is None


def test_room_probe_baseline_matches_pbl_settings():
    variations = mb.Study.load("studies/room_probe").variations
    pbl, baseline = (variations[name].memory.config for name in ("pbl", "random_projection"))
    assert pbl.model_dump(exclude={"latent_rate"}) == baseline.model_dump()


def test_predicted_belief_uses_actions_from_t_and_targets_t_plus_k(room):
    memory = build_memory("pbl", room[0], sampled_times=99, sampled_horizons=99)
    history = make_history(room, 2, 4)
    history = replace(history, starts=torch.tensor([[1, 0, 0, 0], [0, 0, 1, 0]]).bool())
    states, codes = torch.randn(2, 4, 32), torch.eye(4)[history.previous_actions]
    beliefs, indices = memory.predict_beliefs(history, states)
    pairs = [(0, t, end) for end in range(4) for t in range(end)] + [(1, 0, 1), (1, 2, 3)]
    assert len(beliefs) == len(pairs)
    for sequence, t, end in pairs:
        _, expected = memory.partial_history(
            codes[sequence, t + 1 : end + 1], states[sequence, t][None]
        )
        assert (beliefs[indices == 4 * sequence + end] - expected).abs().amax(dim=1).min() < 1e-5


def test_default_subsampling_uses_six_times_and_two_horizons(room):
    history = replace(make_history(room, 1, 60), starts=torch.zeros(1, 60).bool())
    memory = build_memory("pbl", room[0])
    assert (
        max(len(memory.predict_beliefs(history, torch.zeros(1, 60, 32))[1]) for _ in range(30))
        == 12
    )


def test_random_projection_embedding_stays_frozen(room):
    memory = build_memory("random_projection", room[0], steps=5)
    before = hash_weights(memory.embed), hash_weights(memory.trunk)
    mb.train_memory(memory, *room, ["image"])
    assert hash_weights(memory.embed) == before[0]
    assert hash_weights(memory.trunk) != before[1]


def test_latent_rate_scales_embedding_learning_rate(room):
    memory = build_memory(
        "pbl", room[0], steps=1, schedule="constant", weight_decay=0, latent_rate=0.25
    )
    before = {name: parameter.clone() for name, parameter in memory.named_parameters()}
    mb.train_memory(memory, *room, ["image"])
    # The size of Adam's first update equals the learning rate.
    changes = {k: (x - before[k]).abs().max().item() for k, x in memory.named_parameters()}
    assert changes == pytest.approx(
        {k: 1e-3 / (4 if "embed" in k else 1) for k in changes}, rel=0.02
    )


def test_pbl_latent_collapses_only_without_stop_gradients(room, monkeypatch):
    def measure_spread(**settings):
        memory = build_memory("pbl", room[0], steps=200, learning_rate=5e-3, **settings)
        mb.train_memory(memory, *room, ["image"])
        return compute_losses(memory, make_history(room))["spread"].item()

    assert measure_spread() > 0.3
    assert measure_spread(latent_rate=1) > 0.3

    def compute_error_without_detach(prediction, target):
        return (prediction - target).square().sum(dim=-1)

    for module in ("prediction", "pbl.memory"):
        monkeypatch.setattr(
            f"modalbridge_memories.{module}.compute_squared_error", compute_error_without_detach
        )
    assert measure_spread(latent_rate=1) < 0.03


def test_draw_loss_depends_on_state(room):
    memory = build_memory("simcore_draw", room[0], steps=150, horizon=1, learning_rate=5e-3)
    history = make_history(room, 64)
    mb.train_memory(memory, *room, ["image"])
    states = memory(history, torch.zeros(64, 32))

    def compute_loss(memory_states):
        torch.manual_seed(0)
        return sum(memory.losses(history, memory_states).values()).item() / memory.config.weight

    assert compute_loss(states.roll(20, dims=0)) > compute_loss(states) + 1


def test_probe_detaches_states_and_scores_chance_on_zero_states():
    states, cells = torch.zeros(64, 3, requires_grad=True), torch.arange(64) % 8
    dataset = states * 1, cells
    config = ProbeConfig(train=["a"], steps=200, hidden=[])
    decoder = fit_decoder(config, dataset, dataset, 8, mb.Monitor(progress=False))
    assert states.grad is None
    loss = torch.nn.functional.cross_entropy(decoder(states), cells)
    assert loss.item() == pytest.approx(torch.tensor(8.0).log().item(), abs=0.02)


def test_hidden_states_reset_at_episode_starts(room):
    (pipeline, pairs), memory = room, build_memory("gru", room[0])
    states, state = mb.compute_hidden_states(memory, pipeline, pairs, ["image"]), torch.zeros(1, 32)
    history = make_history(room, 1, 130)
    assert history.starts.sum() == 3
    assert torch.allclose(memory(history, state)[0], states[:130], atol=1e-5)


def test_room_reports_object_position_and_steps_since_visible():
    env, steps_since_visible = mb.make_env("object_room"), -1
    env.action_space.seed(0)
    for seed in range(5):
        observation, steps_since_visible, truncated = env.reset(seed=seed)[0], -1, False
        while not truncated:
            white = (observation["image"][1::4, 1::4] == 255).all(axis=-1)
            steps_since_visible = (
                0 if white.any() else steps_since_visible + (steps_since_visible >= 0)
            )
            assert observation["object"][1] == steps_since_visible
            if white.any():
                y, x = (observation["image"][4, 4, :2].astype(int) - 40) // 32
                (dy,), (dx,) = white.nonzero()
                assert observation["object"][0] == 6 * (y + dy - 1) + x + dx - 1
            observation, _, _, truncated, _ = env.step(env.action_space.sample())
