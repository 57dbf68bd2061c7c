"""A taped function returns the same results as the eager one, whether or not it is traceable."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import modalbridge as mb
from modalbridge.nn.tape import MAX_SIGNATURES
from modalbridge.recipes.builders import build_modalities
from tests.support.toys import make_vector_avae

CALLS = 4


@pytest.fixture(autouse=True)
def _immediate_tracing(monkeypatch):
    monkeypatch.setattr("modalbridge.nn.tape.BREAK_EVEN_CALLS", 0)
    monkeypatch.setattr("tests.TAPE_SAFE", True, raising=False)


def count_eager_calls(build_step, **options):
    """Assert that taping `build_step()` changes no result, and return how often it ran eagerly."""
    eager_calls = []

    def compute_results(wrap):
        torch.manual_seed(0)
        function = build_step()
        eager_calls.clear()
        call = wrap(lambda x: (eager_calls.append(1), function(x))[1])
        inputs = torch.randn(CALLS, 6, 3, generator=torch.Generator().manual_seed(1))
        return [call(x).detach().clone() for x in inputs], torch.rand(3)

    torch.testing.assert_close(
        compute_results(lambda function: function),
        compute_results(partial(mb.taped, **options)),
        rtol=0,
        atol=0,
    )
    return len(eager_calls)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_replay_matches_eager_with_batch_norm_dropout_and_clipping(precision):
    def build_step():
        network = nn.Sequential(mb.MLP(3, [8], norm="batch"), nn.Dropout(), nn.Linear(8, 1))
        adam = mb.Adam(network.parameters(), 0.1, max_gradient=0.1)

        def step(x):
            adam.zero_grad()
            with mb.autocast(precision):
                loss = network(x).float().square().mean()
            loss.backward()
            adam.step()
            return torch.cat([tensor.flatten().float() for tensor in network.state_dict().values()])

        return step

    assert count_eager_calls(build_step) == 1


@pytest.mark.parametrize(("calls", "expected_eager_calls"), [(None, 4), (3, 4), (9, 1)])
def test_tracing_is_deferred_until_its_cost_is_amortized(monkeypatch, calls, expected_eager_calls):
    monkeypatch.setattr("modalbridge.nn.tape.BREAK_EVEN_CALLS", 3)
    eager_calls = []
    call = mb.taped(lambda x: (eager_calls.append(x), -x)[1], calls)
    assert [call(x).item() for x in torch.arange(9)] == list(range(0, -9, -1))
    assert len(eager_calls) == expected_eager_calls


def test_taped_step_uses_current_learning_rate():
    weight = nn.Parameter(torch.zeros(1))
    adam = mb.Adam([weight], 1)

    @mb.taped
    def step(gradient):
        adam.zero_grad()
        (weight * gradient).sum().backward()
        adam.step()

    for rate in (1, 0.5, 0.25):
        adam.rate = rate
        step(torch.ones(1))
    # With a constant gradient, each Adam step equals the learning rate.
    assert weight.item() == pytest.approx(-1.75)


def branch_on_mutated_constant(x):
    result = x.new_zeros(2)
    result[0] = x.sum()
    return x if result.sum() > 0 else -x


def replace_tensor_data(x):
    result = x + 1
    result.data = 3 * x
    return result + 1


TRACEABLE = {
    "an unused random sample": lambda x: (torch.rand(5), x + torch.randn(3))[1],
    "a literal that changes": lambda x: torch.tensor([1.0, 2, 3]).add_(x[0]),
    "NumPy indices": lambda x: x[np.arange(3), x[:3].argmax(dim=1)],
    "a branch on a constant": lambda x: x + 1 if torch.ones_like(x).bool().all() else x,
    "indices of a constant mask": lambda x: x[(torch.arange(6) > 2).nonzero(as_tuple=True)],
    "multiple outputs": lambda x: torch.stack(x.unbind(1)[::-1]) * x.max(dim=0).values[:, None],
    "identity": lambda x: x,
}
UNTRACEABLE = {
    "a branch": lambda x: x if x[0, 0] > 0 else -x,
    "item": lambda x: x * x.sum().item(),
    "a list": lambda x: torch.tensor(x.tolist()),
    "NumPy": lambda x: torch.from_numpy(np.sort(x.numpy())),
    "a mask": lambda x: x[x > 0],
    "a write by mask": lambda x: x.clone().index_put_((x > 0,), torch.tensor(0.0)),
    "nonzero": lambda x: (x > 0).nonzero(),
    "a branch on a random sample": lambda x: x if torch.rand(()) > 0.5 else -x,
    "a constant that was written to": branch_on_mutated_constant,
    "a list of tensors": lambda x: torch.tensor([x[0, 0], x[0, 1]]),
    "split points": lambda x: x.tensor_split(x[:1].argmax(dim=1) + 1)[0],
    "replaced data": replace_tensor_data,
    "a reshaped alias": lambda x: (y := x + 1, y.detach().unsqueeze_(0), y.sum(dim=0))[2],
    "a kernel that the interpreter lacks": lambda x: 2 // x,
}


@pytest.mark.parametrize("name", TRACEABLE)
def test_traceable_function_runs_eagerly_once(name):
    assert count_eager_calls(lambda: TRACEABLE[name]) == 1


@pytest.mark.parametrize("name", UNTRACEABLE)
def test_untraceable_function_always_runs_eagerly(name):
    assert count_eager_calls(lambda: UNTRACEABLE[name]) == CALLS


def test_each_call_signature_is_traced_separately():
    call = mb.taped(lambda x, power: {"mean": x.pow(power).sum() / len(x), "power": power})
    for _ in range(2):
        assert call(torch.tensor([1.0, 3]), 2) == {"mean": 5, "power": 2}
        assert call(torch.tensor([1.0, 3]), 1) == {"mean": 2, "power": 1}
        assert call(torch.tensor([1.0, 3, 8]), 1) == {"mean": 4, "power": 1}


def test_non_contiguous_inputs_are_supported():
    call = mb.taped(lambda x, factor: x.reshape(-1) * factor)
    for x in torch.arange(12).reshape(2, 2, 3):
        for factor in (1, 1.0):
            torch.testing.assert_close(call(x[:, :2], factor), x[:, :2].flatten() * factor)


def test_aliased_arguments_are_traced_as_separate_inputs():
    call, one = mb.taped(torch.sub), torch.ones(1)
    assert [call(one, one).item(), call(3 * one, one).item()] == [0, 2]


def test_third_party_module_is_taped_only_with_tape_safe(monkeypatch):
    class ThirdPartyLayer(nn.Linear):
        pass

    monkeypatch.delattr("tests.TAPE_SAFE")
    network = nn.Sequential(mb.MLP(2, [2]), ThirdPartyLayer(2, 2))
    assert mb.can_tape(network[0])
    assert not mb.can_tape(network)
    monkeypatch.setattr("tests.TAPE_SAFE", True, raising=False)
    assert mb.can_tape(network)
    monkeypatch.setattr(mb.MLP, "forward", np.ones, raising=False)
    assert not mb.can_tape(network)
    monkeypatch.delattr(mb.MLP, "forward")
    network[0][0].register_forward_hook(print)
    assert not mb.can_tape(network)


def test_function_of_a_package_without_tape_safe_is_returned_unchanged(monkeypatch):
    assert mb.taped(replace_tensor_data) is not replace_tensor_data
    monkeypatch.delattr("tests.TAPE_SAFE")
    assert mb.taped(replace_tensor_data) is replace_tensor_data


def test_environment_variable_disables_taping(monkeypatch):
    monkeypatch.setenv("MODALBRIDGE_TAPE", "0")
    assert mb.taped(torch.neg) is torch.neg
    assert not mb.can_tape(nn.ReLU())


def test_encoder_with_third_party_subclass_mixin_or_config_is_not_taped(monkeypatch):
    monkeypatch.delattr("tests.TAPE_SAFE")
    encoder = make_vector_avae()
    assert mb.can_tape(encoder)

    class Subclass(type(encoder)):
        pass

    class Mixin:
        pass

    class Mixed(Mixin, type(encoder)):
        __module__ = type(encoder).__module__

    class Config(type(encoder.config)):
        pass

    modalities = dict(encoder.modalities.items())
    assert not mb.can_tape(Subclass(encoder.config, modalities))
    assert not mb.can_tape(Mixed(encoder.config, modalities))
    assert not mb.can_tape(type(encoder)(Config(), modalities))


@pytest.mark.parametrize("stepped", ["optimizer", "scheduler"])
@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
def test_torch_optimizer_or_scheduler_step_runs_eagerly(stepped):
    def build_step():
        weight = nn.Parameter(torch.ones(3))
        optimizer = torch.optim.SGD([weight], 0.1, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

        def step(x):
            weight.grad = x[0]
            (optimizer if stepped == "optimizer" else scheduler).step()
            return weight * scheduler.get_last_lr()[0]

        return step

    assert count_eager_calls(build_step) == CALLS


def test_returned_items_are_floats_that_each_replay_recomputes():
    eager_calls = []

    def compute_statistics(x):
        eager_calls.append(x)
        total = x.sum()
        before = total.item()
        return {"sum": float(np.mean([before])), "twice": total.mul_(2).item(), "constant": 0.5}

    call = mb.taped(compute_statistics, returns_items=True)
    for value in (1, 2, 3):
        result = call(torch.full([2], float(value)))
        assert result == {"sum": 2 * value, "twice": 4 * value, "constant": 0.5}
        assert {type(x) for x in result.values()} == {float}
    assert len(eager_calls) == 1


@pytest.mark.parametrize("name", ["a branch", "item"])
def test_item_that_is_not_returned_prevents_replay(name):
    assert count_eager_calls(lambda: UNTRACEABLE[name], returns_items=True) == CALLS


def test_items_that_are_equal_while_recording_are_not_confused():
    call = mb.taped(lambda x: (x[1].item(), x[0].item())[::-1], returns_items=True)
    assert [call(torch.tensor([1.0, y])) for y in (1, 2)] == [(1, 1), (1, 2)]


def test_switch_to_eval_mode_discards_the_trace():
    call, x = mb.taped(dropout := nn.Dropout()), torch.ones(100)
    assert not torch.equal(call(x), x)
    dropout.eval()
    assert torch.equal(call(x), x)


def test_attribute_that_changes_on_every_call_is_not_recorded_repeatedly(monkeypatch):
    monkeypatch.setattr("modalbridge.nn.tape.BREAK_EVEN_CALLS", 3)
    settings, recorded = {"scale": 0.0}, []

    def scale(x):
        recorded.append(x is not one)  # A recording clones its inputs.
        return x * settings["scale"]

    call, one = mb.taped(scale, watch=[settings]), torch.ones(())
    for step in range(16):
        settings["scale"] = float(step)
        assert call(one) == step
    assert sum(recorded) == 4


def test_signature_count_is_bounded():
    eager_calls = []
    call = mb.taped(lambda x, factor: (eager_calls.append(factor), x * factor)[1])
    for factor in [*range(MAX_SIGNATURES + 1)] * 2:
        assert call(torch.ones(()), factor) == factor
    assert eager_calls[MAX_SIGNATURES + 1 :] == [MAX_SIGNATURES]


def collect_small_pairs(recipe):
    modalities = build_modalities(recipe, recipe.policy_modalities)
    return mb.collect_pairs(recipe.world.build(4), modalities, mb.DataConfig(pairs=100))


@pytest.mark.parametrize(
    "name", ["avae", "jmvae", "m2vae", "mvae", "mmvae", "mopoe", "muse", "gmc", "contrastive"]
)
def test_taped_encoder_training_matches_eager_weights(name, monkeypatch):
    modality = {"type": "vector", "hidden": [8], "decoder_hidden": [8]}
    tables = {
        "world": {"type": "pendulum"},
        "modalities": {"sound": modality, "state": modality},
        "encoder": {"type": name, "steps": 6, "batch_size": 8, "latent_dim": 4},
        "protocol": {"type": "pretrain"},
    }
    if name not in ("gmc", "contrastive"):
        tables["encoder"]["ramp"] = 0.5
    recipe = mb.Recipe.from_dict(tables)
    pairs, batches = collect_small_pairs(recipe), []

    def train_weights():
        torch.manual_seed(0)
        encoder = recipe.encoder.build(build_modalities(recipe, recipe.policy_modalities))
        losses = encoder.losses
        encoder.losses = lambda batch: (batches.append(encoder.training), losses(batch))[1]
        return mb.train_encoder(encoder, pairs).state_dict()

    taped = train_weights()
    assert sum(batches) == (3 if "ramp" in tables["encoder"] else 1)
    monkeypatch.delattr("modalbridge_encoders.TAPE_SAFE")
    torch.testing.assert_close(train_weights(), taped, rtol=0, atol=0)


def test_cached_autocast_weights_are_not_captured():
    layer, x = nn.Linear(1, 1, bias=False), torch.ones(1, 1)
    call = mb.taped(layer)
    for weight in (1, 2):
        nn.init.constant_(layer.weight, weight)
        with mb.autocast("bfloat16"):
            assert layer(x).item() == call(x).item() == weight


def test_attribute_change_in_a_taped_methods_object_takes_effect():
    class Scaler:
        factor = 1

        def multiply(self, x):
            return self.factor * x

    scaler = Scaler()
    multiply = mb.taped(scaler.multiply)
    assert [multiply(torch.ones(())).item() for _ in range(3)] == [1] * 3
    scaler.factor = 2
    assert multiply(torch.ones(())).item() == 2


def test_first_item_added_to_a_watched_container_takes_effect():
    offsets = []
    add_offsets = mb.taped(lambda x: x + sum(offsets), watch=[offsets])
    assert [add_offsets(torch.ones(())).item() for _ in range(3)] == [1] * 3
    offsets.append(2)
    assert add_offsets(torch.ones(())).item() == 3
