"""Contract rules for encoders."""

from dataclasses import dataclass, replace
from itertools import combinations, product
from typing import Any

import torch

import modalbridge as mb

from ..config.registry import ConfiguredPlugin
from ..inference.policy_files import copy_state_dict
from .assertions import is_close, require, require_round_trip, require_tensor
from .losses import Tensors, apply_sign_update, find_nonzero, find_used_parameters, validate_losses
from .rules import Case, Contract, Report, Skipped, filter_supported
from .stubs import SENSORS, StubModality

BATCH_SIZE, SEQ_LEN = SHAPE = 8, 2
CONFIGS = {
    "a": mb.ModalityConfig(hidden=[12], decoder_hidden=[8]),
    "b": mb.ModalityConfig(hidden=[12], decoder_hidden=[8]),
    "c": mb.ModalityConfig(hidden=[10], decoder_hidden=[8], stack=1),
}


@dataclass
class EncoderCase(Case):
    """An encoder over the stub modalities in `names`."""

    names: list[str]

    def get_arguments(self) -> tuple[Any, ...]:
        """Return new stub modalities by name."""
        return ({name: StubModality(CONFIGS[name], SENSORS[name]) for name in self.names},)

    def validate(self) -> None:
        """Check the config against the modality names."""
        self.configured.config.check(self.names)

    def list_subsets(self) -> list[tuple[str, ...]]:
        """Return the non-empty subsets of `names`."""
        return [x for size in range(len(self.names)) for x in combinations(self.names, size + 1)]

    def make_batch(self) -> mb.Batch:
        """Return a fixed random batch, [BATCH_SIZE, SEQ_LEN], with all modalities present."""
        shapes = {name: (CONFIGS[name].stack, *SENSORS[name].shape) for name in self.names}
        with mb.use_torch_seed(0):
            observations = {name: torch.randn(*SHAPE, *shapes[name]) for name in sorted(shapes)}
        actions = torch.zeros(SHAPE, dtype=torch.int64)
        starts = (torch.arange(SEQ_LEN) == 0).repeat(BATCH_SIZE, 1)
        return replace(mb.Batch.complete(observations), previous_actions=actions, starts=starts)

    def make_masked_batch(self, fill_value: float = 0) -> mb.Batch:
        """Return a batch that cycles through the modality subsets, with `fill_value` if masked."""
        batch, subsets = self.make_batch(), self.list_subsets()
        assigned = [subsets[i % len(subsets)] for i in range(BATCH_SIZE * SEQ_LEN)]
        observations, present = {}, {}
        for name, frames in batch.readings.items():
            present[name] = torch.tensor([name in subset for subset in assigned]).view(SHAPE)
            observations[name] = mb.where_present(present[name], frames, torch.tensor(fill_value))
        return replace(batch, readings=observations, present=present)

    def build_trained(self) -> mb.MultimodalEncoder:
        """Return an encoder in eval mode, after one update of weights and running statistics."""
        encoder: mb.MultimodalEncoder = self.build_plugin()
        with mb.use_torch_seed(0):
            apply_sign_update(encoder, list(encoder.losses(self.make_batch()).values()))
        return encoder.eval()


CONTRACT = Contract[EncoderCase]()


def run_contract(configured: ConfiguredPlugin[mb.EncoderConfig]) -> Report:
    """Run the encoder rules on `configured`, with 2 and 3 modalities if it accepts them."""
    cases = [EncoderCase(f"{count} modalities", configured, [*CONFIGS][:count]) for count in (2, 3)]
    hint = "The test modalities are named a, b and c. Use those names in the settings."
    return CONTRACT.run_rules(filter_supported(cases, hint))


def _compute_losses(
    encoder: mb.MultimodalEncoder, batch: mb.Batch, precision: mb.Precision = "float32"
) -> tuple[Tensors, Tensors]:
    """Return the validated losses of `encoder` on `batch`, and their gradients."""
    return validate_losses(encoder, lambda: encoder.losses(batch), precision)


def _select_sample(batch: mb.Batch, index: int, step: int) -> mb.Batch:
    """Return the sample of `batch` at [`index`, `step`], as a batch of shape [1, 1]."""
    key = slice(index, index + 1), slice(step, step + 1)
    frames = {name: tensor[key] for name, tensor in batch.readings.items()}
    present = {name: tensor[key] for name, tensor in batch.present.items()}
    history = (x if x is None else x[key] for x in (batch.previous_actions, batch.starts))
    return mb.Batch(frames, present, *history)


@CONTRACT.add_blocking_rule("losses-are-named-scalars", "Return finite scalar batch means by name.")
def _check_loss_format(case: EncoderCase) -> None:
    losses, _ = _compute_losses(case.build_plugin(), case.make_batch())
    require(losses, "losses() is empty for a batch with all modalities")


@CONTRACT.add_blocking_rule(
    "latent-for-every-subset",
    "Return [batch, time, latent_dim] for any subset of modalities in `batch.names`.",
)
def _check_subset_latents(case: EncoderCase) -> None:
    encoder, shape = case.build_trained(), (*SHAPE, case.configured.config.latent_dim)
    for subset in case.list_subsets():
        latent = encoder.latent(case.make_batch().only(*subset))
        label = f"the latent of {'+'.join(subset)}"
        require_tensor(latent, label, shape, torch.float32)
        require(not is_close(latent, latent.roll(1, 0), 1e-7), f"{label} ignores its input")


@CONTRACT.add_blocking_rule(
    "latent-is-deterministic",
    "In latent(), return the mean, apply dropout only if `self.training`, and modify no state.",
)
def _check_latent_determinism(case: EncoderCase) -> None:
    encoder = case.build_trained()
    weights = copy_state_dict(encoder)
    first, second = (encoder.latent(case.make_masked_batch()) for _ in range(2))
    require(is_close(first, second, 0), "latent() is not deterministic in eval mode")
    require(is_close(copy_state_dict(encoder), weights, 0), "latent() modifies state_dict()")


@CONTRACT.add_rule(
    "losses-train-the-latent",
    "Register networks in mb.Named, and make a loss depend on each one without detach().",
)
def _check_latent_gradients(case: EncoderCase) -> None:
    encoder, batch = case.build_trained(), case.make_batch()
    used = {x: find_used_parameters(encoder, encoder.latent(batch.only(x))) for x in case.names}
    shared = set.intersection(*used.values())
    trained = find_nonzero(_compute_losses(encoder.train(), batch)[1])
    for name, weights in used.items():
        require((weights - shared or weights) & trained, f"no loss trains the latent of {name}")


@CONTRACT.add_rule("reads-scaled-frames", "Run trunks with self.through, or call scale() first.")
def _check_input_scaling(case: EncoderCase) -> None:
    encoder, batch, latents = case.build_trained(), case.make_batch(), []
    for gain in (1, 50):
        observations = {name: gain * (frames + 1) for name, frames in batch.readings.items()}
        for name, modality in encoder.modalities.items():
            modality.fit(observations[name].flatten(0, 2))
        latents.append(encoder.latent(replace(batch, readings=observations)))
    require(is_close(latents[0], latents[1], 1e-3), "the latent depends on the input scale")


@CONTRACT.add_rule(
    "rows-are-independent",
    "Fuse by `batch.mask`, not by `batch.names`, and use no batch statistics in eval mode.",
)
def _check_batch_independence(case: EncoderCase) -> None:
    encoder, batch = case.build_trained(), case.make_masked_batch()
    expected = encoder.latent(batch)
    for i, t in product(range(BATCH_SIZE), range(SEQ_LEN)):
        sample = _select_sample(batch, i, t)
        names = [name for name in sample.names if sample.present[name].all()]
        matches = is_close(encoder.latent(sample.only(*names)), expected[i, t][None, None])
        require(matches, f"the latent of {'+'.join(names)} depends on other samples")


@CONTRACT.add_rule(
    "absent-readings-are-ignored",
    "Masked inputs may be NaN, and 0 * NaN is NaN. Use self.through, on_present or where_present.",
)
def _check_masking(case: EncoderCase) -> None:
    def compute_outputs(fill_value: float) -> dict[str, Any]:
        encoder = case.build_trained()
        latent = encoder.latent(case.make_masked_batch(fill_value))
        losses, gradients = _compute_losses(encoder.train(), case.make_masked_batch(fill_value))
        return {"latent": latent, "losses": losses, "gradients": gradients}

    expected = compute_outputs(0)
    for fill_value in (1e6, torch.nan):
        for label, actual in compute_outputs(fill_value).items():
            require(is_close(actual, expected[label]), f"masked {fill_value:g} changes the {label}")


@CONTRACT.add_rule(
    "losses-take-any-subset",
    "A modality may be omitted or fully masked. Skip its loss terms, and avoid empty means.",
)
def _check_subset_losses(case: EncoderCase) -> None:
    encoder, batch = case.build_plugin(), case.make_batch()
    for subset in case.list_subsets():
        _compute_losses(encoder, batch.only(*subset))
        present = {name: mask & (name in subset) for name, mask in batch.present.items()}
        _compute_losses(encoder, replace(batch, present=present))


@CONTRACT.add_rule(
    "losses-take-one-row",
    "Skip terms that need several samples, such as a variance. Use mb.MLP, not nn.BatchNorm1d.",
)
def _check_batch_size_one(case: EncoderCase) -> None:
    for training in (True, False):
        encoder = case.build_plugin().train(training)
        _compute_losses(encoder, _select_sample(case.make_batch(), 0, 0))


@CONTRACT.add_rule(
    "order-does-not-matter", "Iterate over the sorted `batch.names` and `self.modalities`."
)
def _check_order_invariance(case: EncoderCase) -> None:
    batch = case.make_masked_batch()
    reordered = batch.only(*reversed(batch.names))
    encoder = case.build_plugin().eval()
    other = replace(case, names=case.names[::-1]).build_plugin().eval()
    matches = is_close(encoder.latent(batch), other.latent(reordered))
    require(matches, "the modality order changes the latent")
    expected = _compute_losses(encoder.train(), batch)[0]
    actual = _compute_losses(other.train(), reordered)[0]
    require(is_close(expected, actual), "the modality order changes the losses")


@CONTRACT.add_rule("works-in-bfloat16", "Call .float() on network outputs, which autocast lowers.")
def _check_autocast(case: EncoderCase) -> None:
    encoder = case.build_plugin()
    for batch in (case.make_batch(), case.make_masked_batch()):
        _compute_losses(encoder, batch, "bfloat16")
    with mb.autocast("bfloat16"):
        latent = encoder.eval().latent(case.make_masked_batch())
    require_tensor(latent, "the latent", (*SHAPE, encoder.config.latent_dim))


@CONTRACT.add_rule(
    "survives-saving",
    "Only state_dict() is saved. Register networks in mb.Named, and other tensors as buffers.",
)
def _check_state_dict_round_trip(case: EncoderCase) -> None:
    encoder, batch = case.build_trained(), case.make_masked_batch()
    target = case.build_plugin(1)
    require_round_trip(encoder, target, lambda model: model.latent(batch), "the latent differs")


@CONTRACT.add_rule(
    "decodes-each-modality",
    "decode() must map [batch, latent_dim] to the modality's decoder() output, or be omitted.",
)
def _check_decoder_shapes(case: EncoderCase) -> None:
    encoder = case.build_trained()
    if not encoder.decodes:
        raise Skipped("decode() is not implemented, so decoders are trained separately")
    latents = encoder.latent(case.make_batch())[:, 0]
    for name, modality in encoder.modalities.items():
        shape = modality.decoder(latents.shape[1])(latents).shape
        require_tensor(encoder.decode(name, latents), f"decode({name!r})", shape)
