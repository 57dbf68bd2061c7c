"""Plugins with one injected fault each, covering every rule of `modalbridge check`."""

import random
from typing import ClassVar

import numpy as np
import torch
from torch import nn

import modalbridge as mb
from modalbridge.testing.stubs import (
    GreedyActor,
    StubAgent,
    StubEncoder,
    StubModality,
    StubWorld,
    StubWorldConfig,
)

FAULTY_PLUGINS = []


def mark_violation(rule, pattern):
    """Register a class that fails `rule` first, with a message that matches `pattern`."""

    def register_class(cls):
        FAULTY_PLUGINS.append((cls, rule, pattern))
        return cls

    return register_class


class World(StubWorld):
    config: StubWorldConfig


@mark_violation("builds", "must define read, reset, step")
class AbstractWorld(mb.World):
    config: StubWorldConfig


@mark_violation("builds", "differs from the constructor argument")
class ReplacesConfig(World):
    def __init__(self, config, count):
        super().__init__(StubWorldConfig(action_repeat=3), count)


@mark_violation("outcomes-fit-the-rows", "for 2 envs")
class ReturnsAllRewards(World):
    def step(self, rows, actions):
        outcome = super().step(rows, actions)
        return mb.Outcome(np.cos(self.angle), outcome.terminated, outcome.truncated)


@mark_violation("outcomes-fit-the-rows", "`terminated` is int64")
class ReturnsIntegerFlags(World):
    def step(self, rows, actions):
        outcome = super().step(rows, actions)
        return mb.Outcome(outcome.reward, 0 * rows, outcome.truncated)


@mark_violation("readings-match-the-spec", "returned float64")
class ReturnsFloat64(World):
    def read(self, sensor, rows):
        return super().read(sensor, rows).astype(float)


class BoundedConfig(StubWorldConfig):
    def spec(self):
        bounded = mb.SensorSpec(shape=(4,), dtype="float32", low=0)
        return super().spec().model_copy(update={"sensors": {"a": bounded}})


@mark_violation("readings-match-the-spec", r"'a' spans \[-.*outside its declared bounds")
class ExceedsBounds(StubWorld):
    config: BoundedConfig


@mark_violation("takes-large-seeds", r"ValueError was raised at .*broken_plugins\.py")
class UsesRandomState(World):
    def reset(self, rows, seeds):
        super().reset(rows, seeds)
        self.angle[rows] = [np.random.RandomState(seed).rand() for seed in seeds]


@mark_violation("seed-decides-the-course", "two identically seeded worlds")
class IgnoresSeeds(World):
    def reset(self, rows, seeds):
        super().reset(rows, np.random.default_rng().integers(10**9, size=len(rows)))


@mark_violation("seed-decides-the-course", "in a reused env")
class SkipsStepCountReset(World):
    def reset(self, rows, seeds):
        self.angle[rows] = seeds % 7


@mark_violation("rows-are-independent", "alone at another index")
class SharesGenerator(World):
    def reset(self, rows, seeds):
        super().reset(rows, seeds)
        self.angle[rows] = np.random.default_rng(seeds).random(len(rows))


@mark_violation("rows-are-independent", "envs outside `rows` were modified")
class StepsAllEnvs(World):
    def step(self, rows, actions):
        self.angle += 0.1
        return super().step(rows, actions)


@mark_violation("reading-changes-nothing", "consecutive read")
class MutatesOnRead(World):
    def read(self, sensor, rows):
        self.angle[rows] += 0.01
        return super().read(sensor, rows)


@mark_violation("leaves-actions-alone", "modified `actions`")
class ShiftsActionsInPlace(World):
    def step(self, rows, actions):
        actions -= 1
        return super().step(rows, actions)


@mark_violation("episodes-end", "did not end")
class NeverTerminates(World):
    def step(self, rows, actions):
        return mb.Outcome(np.zeros(len(rows)), rows < 0, rows < 0)


@mark_violation("never-resets-itself", "called reset")
class Autoresets(World):
    def step(self, rows, actions):
        outcome = super().step(rows, actions)
        if len(done := rows[outcome.truncated]):
            self.reset(done, 0 * done)
        return outcome


@mark_violation("never-resets-itself", "equals its initial one")
class RestoresInitialState(World):
    def reset(self, rows, seeds):
        super().reset(rows, seeds)
        self.start = getattr(self, "start", np.zeros(self.count))
        self.start[rows] = self.angle[rows]

    def step(self, rows, actions):
        outcome = super().step(rows, actions)
        done = rows[outcome.truncated]
        self.angle[done] = self.start[done]
        return outcome


@mark_violation("snapshot-restores", "after restore")
class OmitsStepCountFromSnapshot(World):
    def snapshot(self):
        return {"angle": self.angle.copy()}

    def restore(self, snapshot):
        self.angle[:] = snapshot["angle"]


@mark_violation("snapshot-restores", "after restore")
class AliasesSnapshot(World):
    def snapshot(self):
        return {"angle": self.angle.copy(), "step_count": self.step_count.copy()}

    def restore(self, snapshot):
        self.angle, self.step_count = snapshot["angle"], snapshot["step_count"]


@mark_violation("renders-a-picture", "returned float64")
class RendersFloats(World):
    def render(self, row):
        return np.zeros((4, 4, 3))


class NarrowConfig(mb.ModalityConfig):
    hidden: mb.Layers = [8]  # noqa: RUF012
    decoder_hidden: mb.Layers = [8]  # noqa: RUF012

    def check(self, sensor):
        if sensor.shape != (6,):
            raise mb.SettingError("type", "expected a sensor of shape [6].")


class Modality(StubModality):
    config: NarrowConfig


@mark_violation("features-can-be-stored", "NaN or infinity")
class AppliesLog(Modality):
    def features(self, raw):
        return raw.log()


@mark_violation("features-are-fixed", "fit.. changes")
class CentersFeatures(Modality):
    def features(self, raw):
        return raw - self.scaler.shift


@mark_violation("features-are-fixed", "features are random")
class UsesRandomProjection(Modality):
    def __init__(self, config, sensor):
        super().__init__(config, sensor)
        self.register_buffer("projection", torch.randn(6, 6))

    def features(self, raw):
        return raw @ self.projection


class GainConfig(NarrowConfig):
    gain: float = 2
    network_keys: ClassVar = NarrowConfig.network_keys | {"gain"}


@mark_violation("network-keys-leave-features", "gain = 3.0 changes")
class MisdeclaresNetworkKey(StubModality):
    config: GainConfig

    def features(self, raw):
        return raw * self.config.gain


@mark_violation("trunk-reads-scaled-frames", r"shape \[6, 8\], not \[6, 9\]")
class ReturnsWrongWidth(Modality):
    def trunk(self):
        return super().trunk()[0], 9


@mark_violation("error-scores-each-row", r"shape \[\]")
class ReducesError(Modality):
    def error(self, prediction, frames):
        return super().error(prediction, frames).mean()


@mark_violation("expected-agrees-with-error", "at minimal error")
class SkipsUnscaling(Modality):
    def expected(self, prediction):
        return prediction.float().unflatten(1, self.shape)


@mark_violation("rows-are-independent", "features.. depends on the batch")
class NormalizesByBatch(Modality):
    def features(self, raw):
        return raw / (1 + raw.abs().max())


@mark_violation("rows-are-independent", "more than 1 value per channel")
class UsesBatchNorm(Modality):
    def trunk(self):
        trunk, width = super().trunk()
        return nn.Sequential(trunk, nn.BatchNorm1d(width)), width


@mark_violation("leaves-inputs-alone", "features.. modified")
class DoublesInPlace(Modality):
    def features(self, raw):
        return raw.mul_(2)


@mark_violation("statistics-are-saved", "the scaling differs")
class UsesNonPersistentBuffer(Modality):
    def __init__(self, config, sensor):
        super().__init__(config, sensor)
        self.scaler.register_buffer("shift", torch.zeros(6), persistent=False)


@mark_violation("fits-constant-features", "not finite")
class DividesByZero(Modality):
    def fit(self, features):
        self.scaler.spread.copy_(features.amax(dim=0) - features.amin(dim=0))


@mark_violation("networks-are-new", "share parameters")
class ReusesTrunk(Modality):
    def __init__(self, config, sensor):
        super().__init__(config, sensor)
        self.network = super().trunk()[0]

    def trunk(self):
        return self.network, 8


@mark_violation("works-in-bfloat16", "torch.bfloat16, not torch.float32")
class ReturnsBfloat16Error(Modality):
    def error(self, prediction, frames):
        return super().error(prediction, frames).to(prediction.dtype)


@mark_violation("writes-a-file", "the suffix is 'csv'")
class OmitsSuffixDot(Modality):
    def to_file(self, features):
        return "csv", super().to_file(features)[1]


@mark_violation("losses-are-named-scalars", r"shape \[8, 2, 40\]")
class LeavesLossesUnreduced(StubEncoder):
    def losses(self, batch):
        return {"size": self.latent(batch).square()}


@mark_violation("latent-for-every-subset", "KeyError")
class RequiresAllModalities(StubEncoder):
    def latent(self, batch):
        return super().latent(batch.only(*self.modalities))


@mark_violation("latent-for-every-subset", "latent of b ignores its input")
class IgnoresModality(StubEncoder):
    def through(self, network, name, batch):
        return super().through(network, name, batch) * (name != "b")


@mark_violation("latent-is-deterministic", "not deterministic")
class SamplesLatent(StubEncoder):
    def latent(self, batch):
        return (mean := super().latent(batch)) + 0.01 * torch.randn_like(mean)


@mark_violation("losses-train-the-latent", "latent of b")
class DetachesModality(StubEncoder):
    def through(self, network, name, batch):
        latent = super().through(network, name, batch)
        return latent.detach() if self.training and name == "b" else latent


@mark_violation("reads-scaled-frames", "input scale")
class SkipsScaling(StubEncoder):
    def through(self, network, name, batch):
        return self.on_present(network, batch.present[name], batch.readings[name]).float()


@mark_violation("rows-are-independent", "depends on other samples")
class CountsAbsentModalities(StubEncoder):
    def latent(self, batch):
        return super().latent(batch) * batch.mask.sum(dim=0)[..., None] / len(batch.names)


@mark_violation("absent-readings-are-ignored", "gradient of .* is not finite")
class MasksAfterForward(StubEncoder):
    def through(self, network, name, batch):
        latent = super().through(network, name, mb.Batch.complete(batch.readings))
        return mb.where_present(batch.present[name], latent)


@mark_violation("absent-readings-are-ignored", "masked .* changes the losses")
class UsesMaskedInputs(StubEncoder):
    def losses(self, batch):
        return super().losses(batch) | {"size": batch.readings[batch.names[0]].tanh().mean()}


@mark_violation("losses-take-any-subset", "NaN")
class AveragesEmptyBatch(StubEncoder):
    def losses(self, batch):
        latent = self.latent(batch)
        return {name: latent[batch.present[name]].square().mean() for name in batch.names}


@mark_violation("losses-take-one-row", "'variance' contains NaN")
class RequiresVariance(StubEncoder):
    def losses(self, batch):
        latents = self.latent(batch).flatten(0, 1)
        variance = (latents - latents.mean(dim=0)).square().sum() / (len(latents) - 1)
        return super().losses(batch) | {"variance": variance}


@mark_violation("order-does-not-matter", "changes the losses")
class DependsOnDictOrder(StubEncoder):
    def losses(self, batch):
        return super().losses(batch) | {"first": super().losses(batch)[next(iter(batch.readings))]}


@mark_violation("works-in-bfloat16", "'size' is torch.bfloat16")
class SumsInLowPrecision(StubEncoder):
    def losses(self, batch):
        decoded = self.decode("a", self.latent(batch).flatten(0, 1))
        return super().losses(batch) | {"size": decoded.abs().sum()}


@mark_violation("survives-saving", "the latent differs")
class HasUnregisteredModule(StubEncoder):
    def __init__(self, config, modalities):
        super().__init__(config, modalities)
        self.heads = [nn.Linear(config.latent_dim, config.latent_dim)]

    def latent(self, batch):
        return self.heads[0](super().latent(batch)).float()


@mark_violation("decodes-each-modality", r"3 modalities, decode\('c'\)")
class DecodesOneModality(StubEncoder):
    def decode(self, name, latent):
        return super().decode("a", latent)


class DiscreteConfig(mb.AgentConfig):
    steps: mb.Steps = 2000

    def check(self, actions):
        if actions.kind != "discrete":
            raise mb.SettingError("type", "expected discrete actions.")


class Agent(StubAgent):
    config: DiscreteConfig


@mark_violation("actions-are-in-range", r"spans \[5, 7\], outside \[0, 2\]")
class OffsetsActions(Agent):
    def explore(self, latents, progress, rng):
        return super().explore(latents, progress, rng) + self.actions.start


@mark_violation("actions-are-in-range", "continuous actions, the result of the actor")
class AcceptsAnyActions(StubAgent):
    config: mb.AgentConfig


@mark_violation("metrics-are-finite", "'loss' is nan")
class ReportsNaN(Agent):
    def learn(self, replay, progress, rng):
        return {"loss": super().learn(replay, progress, rng)["loss"] * float("nan")}


@mark_violation("learning-changes-the-actor", "unchanged after 2,048 agent steps")
class TrainsOtherNetwork(Agent):
    def __init__(self, config, inputs, actions):
        super().__init__(config, inputs, actions)
        self.actor = GreedyActor(inputs)


@mark_violation("actor-is-deterministic", "not deterministic")
class HasStochasticActor(Agent):
    def __init__(self, config, inputs, actions):
        super().__init__(config, inputs, actions)
        self.actor.rewards.register_forward_hook(lambda _, __, out: out + torch.randn_like(out))


@mark_violation("actor-survives-saving", "differ after load_state_dict")
class HasUnregisteredBias(Agent):
    def __init__(self, config, inputs, actions):
        super().__init__(config, inputs, actions)
        bias = torch.randn(3)
        self.actor.rewards.register_forward_hook(lambda _, __, out: out + bias)


@mark_violation("seed-decides-the-training", "explore.. is not reproducible")
class ExploresUnseeded(Agent):
    def explore(self, latents, progress, rng):
        return torch.from_numpy(np.random.randint(3, size=len(latents)))


@mark_violation("seed-decides-the-training", "learn.. is not reproducible")
class SamplesUnseeded(Agent):
    def learn(self, replay, progress, rng):
        return super().learn(replay, progress, np.random.default_rng())


@mark_violation("resumes-from-a-checkpoint", r"`BuildsModuleInLearn\.late` is created or replaced")
class BuildsModuleInLearn(Agent):
    def learn(self, replay, progress, rng):
        self.late = torch.nn.Linear(1, 1)
        return super().learn(replay, progress, rng)


@mark_violation("resumes-from-a-checkpoint", "after resuming from a checkpoint")
class HasClosureState(Agent):
    def begin(self, replay):
        self.calls = iter(range(10**6)).__next__

    def learn(self, replay, progress, rng):
        rng.random(self.calls())
        return super().learn(replay, progress, rng)


@mark_violation(
    "resumes-from-a-checkpoint", r"(?s)unsupported.*HasIterator\.counter.*load_state_dict"
)
class HasIterator(Agent):
    def begin(self, replay):
        self.counter = iter(range(10))


@mark_violation("resumes-from-a-checkpoint", r"unsupported.*HasIteratorAndNoMetrics\.counter")
class HasIteratorAndNoMetrics(HasIterator):
    def learn(self, replay, progress, rng):
        super().learn(replay, progress, rng)
        return {}


@mark_violation("trains-its-trunk", "contains no trunk")
class OmitsTrunk(Agent):
    def __init__(self, config, inputs, actions):
        super().__init__(config, mb.Inputs(inputs.size), actions)


@mark_violation("trains-its-trunk", "does not update the actor's trunk")
class FreezesTrunk(Agent):
    def __init__(self, config, inputs, actions):
        super().__init__(config, inputs, actions)
        self.actor.rewards[0].requires_grad_(False)


class Protocol(mb.TransferProtocol):
    def run(self, trial):
        perception = trial.train_encoder(trial.collect(trial.recipe.modalities))
        policy = trial.train_agent(perception, self.get_train_modalities())
        self.save_policy(trial, policy)
        modalities = self.config.train, ["c"]
        trial.evaluate(
            [mb.Condition(name, policy, *modalities) for name in self.get_method_names(trial)]
        )

    def get_train_modalities(self):
        return self.config.train

    def save_policy(self, trial, policy):
        trial.save(policy)

    def get_method_names(self, trial):
        return [trial.method]


@mark_violation("runs", "no modality 'image'")
class HardcodesSensor(Protocol):
    def get_train_modalities(self):
        return ["image"]


@mark_violation("makes-rows", "no rows")
class SkipsEvaluation(Protocol):
    def get_method_names(self, trial):
        return []


@mark_violation("rows-are-told-apart", "method='same'")
class DuplicatesMethodName(Protocol):
    def get_method_names(self, trial):
        return ["same", "same"]


@mark_violation("rows-own-up-to-training", r"trained on \['c'\]")
class TrainsOnTestSensor(Protocol):
    def get_train_modalities(self):
        return ["a", "b", "c"]


@mark_violation("saves-a-policy", "no policy")
class SkipsSaving(Protocol):
    def save_policy(self, trial, policy):
        return None


@mark_violation("seed-decides-the-rows", "two runs")
class UsesUnseededRandom(Protocol):
    def get_method_names(self, trial):
        return [str(random.random())]


@mark_violation("survives-reuse", "cached stages differs")
class ReliesOnBuildSideEffect(Protocol):
    def get_method_names(self, trial):
        names = ["first"]
        trial.stage("choose", {}, lambda directory, monitor: names.append("second"))
        return names
