"""`Trial`, the facade through which a protocol runs one seed's stages."""

from collections.abc import Collection, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..artifacts.results import Curve, Episode, LatentRecord
from ..artifacts.stage_cache import Stored
from ..artifacts.weight_headers import TRAINING_FILE, find_encoder_files_by_seed, read_header
from ..config.finetuning import FinetuneConfig
from ..config.models import Dropout
from ..config.teacher import TeacherConfig
from ..data.demonstrations import Demonstrations
from ..data.pairs import Pairs
from ..inference.observation_pipeline import ObservationPipeline, RawSenses
from ..inference.perception import Perception
from ..inference.policy import Policy
from ..inference.policy_files import build_memory_and_agent, dump_encoder, read_encoder
from ..interfaces.agent import Agent
from ..interfaces.memory import Memory
from ..nn.devices import resolve_device
from ..nn.layers import use_torch_seed
from ..recipes.builders import ModalityInputs
from ..recipes.recipe import Recipe
from ..teachers.base import Teacher
from ..training.encoder import fit_scaling, move_to_context
from ..training.health import fit_health_model
from ..training.labeling import LabelingSettings
from ..training.pair_collection import Driver
from ..training.unseen_values import copy_if_maskable
from ..utils.errors import PluginError
from ..utils.seeds import SeedPurpose, derive_seed
from . import distillation_stages as distillation
from . import scoring, student_stages
from .continuation import SourcePolicy, dump_training_state, load_source_policy
from .fingerprint import compute_plugin_fingerprint
from .learning_curve import compute_learning_curve
from .logged_data import LoggedData, load_logged_data
from .offline_scoring import evaluate_offline
from .pair_stages import PairSource, get_pair_modalities
from .scoring import Condition
from .size_checks import check_pair_storage
from .stage_inputs import identify_device, store_value
from .stage_runner import CustomStage, StageBuilder, StageRunner
from .teacher_stage import load_recipe_teacher
from .training_stages import AgentStage, EncoderStage, MemoryStage, RefitStage, load_stage_weights


class Trial:
    """One seed of a recipe, whose methods are the stages that a protocol calls.

    Each stage reads only the modalities passed to it, and is reused if it is in the stage cache.
    """

    def __init__(self, recipe: Recipe, runner: StageRunner) -> None:
        resolve_device(recipe.device)  # Fail early if the device is unavailable.
        self.recipe, self.method = recipe, recipe.method
        self.result, self.seed = runner.result, runner.result.seed
        self._runner, self._source = runner, PairSource(recipe, runner)
        self._continued = load_source_policy(recipe, self.seed)
        self._training_states: list[tuple[Agent, Path]] = []
        self._pairs: dict[frozenset[str], Stored[Pairs]] = {}
        self.evaluated: list[tuple[Condition, Sequence[scoring.Evaluation]]] = []

    def stage(self, name: str, inputs: Mapping[str, Any], build: StageBuilder) -> Stored[Path]:
        """Run the custom stage `name`, and return the directory that `build` wrote to.

        The cache key covers the seed and the protocol's code. Pass all other dependencies in
        `inputs`. On a cache hit, `build` is not called.
        """
        builder = Stored(build, compute_plugin_fingerprint(self.recipe.protocol.plugin))
        return self._runner.run_stage(name, CustomStage(self.seed, inputs, builder))

    def collect(self, modalities: Collection[str]) -> Stored[Pairs]:
        """Return reward-free pairs of `modalities`, from `data.path` or else from rollouts."""
        names, data = frozenset(modalities), self.recipe.data
        if names not in self._pairs:
            if data.path:
                self._pairs[names] = self._source.read_logs(modalities)
            else:
                self._pairs[names] = self._source.collect_pairs("data", modalities, data)
        return self._pairs[names]

    def check_disk_space(self, key: str, pairs: int) -> None:
        """Raise a `RecipeError` for the recipe `key` if `pairs` more pairs do not fit on disk."""
        check_pair_storage(self.recipe, self._runner.cache, key, pairs)

    def collect_with_policy(
        self, policy: Stored[Policy], acts_on: Collection[str], pairs: int, random_share: float
    ) -> Stored[Pairs]:
        """Collect `pairs` pairs of all modalities while `policy` acts on the modalities `acts_on`.

        `random_share` is the fraction of random actions. The data depends on a trained policy, so
        it is not valid for zero-shot transfer.
        """
        data, modalities = self.recipe.data.to_live_collection(pairs), self.recipe.modalities
        settings = sorted(acts_on), random_share
        driver = Driver(policy.value.with_fallback(repetition=[], health_model=False), *settings)
        stored = store_value(driver, policy, settings)
        return self._source.collect_pairs("data_in_play", modalities, data, driver=stored)

    def collect_test_pairs(
        self, modalities: Collection[str], probe: str, pairs: int
    ) -> Stored[Pairs]:
        """Collect `pairs` pairs of `modalities` from held-out episodes, with `probe` as state."""
        data = self.recipe.data.to_live_collection(pairs).model_copy(update={"probe": probe})
        return self._source.collect_pairs("data_unseen", modalities, data, unseen=True)

    def fit_scaling(self, pairs: Stored[Pairs]) -> Stored[RawSenses]:
        """Fit the feature scaling and health model of `pairs`, for training without an encoder."""
        if self._continued:
            return self._get_continued_pipeline(self._continued)
        inputs = ModalityInputs.from_recipe(self.recipe, get_pair_modalities(pairs))
        fit_scaling(modalities := inputs.build(), pairs.value, seed=self.seed)
        fit_health_model(pipeline := RawSenses(modalities), pairs.value, seed=self.seed)
        return store_value(pipeline, pairs, inputs)

    def train_encoder(
        self, pairs: Stored[Pairs] | None = None, paired: bool = True
    ) -> Stored[Perception]:
        """Train the recipe's encoder on every modality in `pairs`.

        Args:
            pairs: Training data. By default, pairs are collected for all modalities of the recipe.
            paired: False trains on unpaired observations, as a control. If True and `encoder.from`
                or `agent.from` is set, that encoder is loaded and `pairs` is not used.
        """
        recipe = self.recipe
        if self._continued and paired:
            return self._record_check("encoder", self._get_continued_pipeline(self._continued))
        if recipe.encoder_from and paired:
            return self._record_check("encoder", self._reuse_encoder(Path(recipe.encoder_from)))
        pairs = pairs or self.collect(recipe.modalities)
        if (plugin := recipe.encoder) is None:
            raise PluginError("train_encoder requires the protocol config to set uses_encoder.")
        modalities = ModalityInputs.from_recipe(recipe, get_pair_modalities(pairs))
        device = identify_device(recipe, plugin)
        context = [name for name in recipe.context if name in modalities.plugins]
        stage = EncoderStage(self.seed, device, plugin, modalities, pairs, paired, context)
        with use_torch_seed(0):  # Placeholder weights must not advance the caller's RNG.
            template = Perception(*stage.build_modules())
        template.sensor_specs = modalities.sensors
        stored = self._runner.run_stage("encoder", stage)
        return self._record_check("encoder", load_stage_weights(template, stored))

    def _get_continued_pipeline(self, source: Stored[SourcePolicy]) -> Stored[Any]:
        return Stored(source.value.policy.controller.perception, source.key)

    def _reuse_encoder(self, directory: Path) -> Stored[Perception]:
        recipe, file = self.recipe, find_encoder_files_by_seed(directory, [self.seed])[self.seed]
        perception = read_encoder(file, recipe.registry, recipe.sensors)
        if perception.ranges and recipe.chosen_world:
            self._source.check_feature_ranges(perception.ranges, "the encoder's training data")
        inputs: list[Any] = [
            read_header(file)[1],
            recipe.encoder,
            recipe.modalities,
            recipe.context,
        ]
        if perception.context != recipe.context:
            collect = self._source.collect_sample if recipe.chosen_world else self.collect
            inputs.append(pairs := collect(recipe.modalities))
            move_to_context(perception, pairs.value, recipe.context)
        return store_value(perception, *inputs)

    def _record_check(self, stage: str, perception: Stored[Perception]) -> Stored[Perception]:
        if check := perception.value.check:
            self.result.latents.append(LatentRecord(self.seed, stage, check))
        return perception

    def refit(
        self,
        perception: Stored[Perception],
        pairs: Stored[Pairs],
        anchor: Collection[str],
        steps: int,
        learning_rate: float,
    ) -> Stored[Perception]:
        """Align the other modalities' latents to the frozen latent of the `anchor` modalities.

        Trains a copy of `perception` on `pairs` for `steps` gradient steps at `learning_rate`.
        """
        device, anchor = identify_device(self.recipe, self.recipe.encoder), sorted(anchor)
        stage = RefitStage(self.seed, device, perception, pairs, anchor, steps, learning_rate)
        stored = self._runner.run_stage("refit", stage)
        return self._record_check("refit", load_stage_weights(deepcopy(perception.value), stored))

    def replace_encoder(
        self, policy: Stored[Policy], perception: Stored[Perception]
    ) -> Stored[Policy]:
        """Return a policy with the agent and memory of `policy` and the encoder `perception`."""
        agent, memory = policy.value.agent, policy.value.controller.memory
        pipeline, previous = perception.value, policy.value.controller.perception
        if isinstance(previous, Perception):
            pipeline = pipeline.with_anchors(previous.anchors, previous.private)
        return store_value(self._build_policy(pipeline, agent, memory), policy, perception)

    def _build_policy(
        self, pipeline: ObservationPipeline, agent: Agent, memory: Memory | None
    ) -> Policy:
        world, fallback = self.recipe.world.config, self.recipe.fallback
        return Policy(pipeline, agent, world.resolve_spec(), world.action_repeat, fallback, memory)

    def build_untrained_policy(self, perception: Stored[Perception | RawSenses]) -> Stored[Policy]:
        """Return a policy on `perception` with the seed's initial agent and memory weights."""
        recipe, actions = self.recipe, self.recipe.world.config.spec().actions
        with use_torch_seed(derive_seed(self.seed, SeedPurpose.AGENT)):
            inputs = perception.value.inputs
            memory, agent = build_memory_and_agent(
                recipe.agent_memory, recipe.agent, inputs, actions
            )
        policy = self._build_policy(perception.value, agent, memory)
        return store_value(policy, perception, recipe.agent_memory, recipe.agent, recipe.world)

    def train_memory(
        self, perception: Stored[Perception | RawSenses], modalities: Collection[str]
    ) -> Stored[Memory]:
        """Pretrain the recipe's memory on reward-free pairs of `modalities` via `perception`."""
        recipe, pairs = self.recipe, self.collect(self.recipe.used_modalities)
        if (plugin := recipe.memory) is None:
            raise PluginError("train_memory requires the protocol config to set needs_memory.")
        actions = recipe.world.config.spec().actions
        with use_torch_seed(derive_seed(self.seed, SeedPurpose.AGENT)):
            memory: Memory = plugin.build(perception.value.inputs, actions)
        noise = recipe.agent.config.latent_noise if recipe.chosen_agent else 0
        inputs = store_value(memory, plugin, actions), perception, pairs, sorted(modalities)
        device, repeat = identify_device(recipe, plugin), recipe.world.config.action_repeat
        stage = MemoryStage(self.seed, device, *inputs, repeat, noise)
        stored = self._runner.run_stage("memory", stage)
        return load_stage_weights(memory.eval(), stored)

    def train_agent(
        self,
        perception: Stored[Perception | RawSenses],
        modalities: Collection[str],
        dropout: Dropout | None = None,
    ) -> Stored[Policy]:
        """Train the recipe's agent on `modalities`, observed through `perception`.

        Any memory is pretrained or trained jointly, as the protocol config specifies. `dropout`
        randomly masks modalities during training.
        """
        recipe, config = self.recipe, self.recipe.protocol.config
        source = None if self._training_states else self._continued  # A later agent is a control.
        if isinstance(extended := perception.value, Perception):
            if source and extended.anchors:  # The actor's input size is fixed.
                extended = extended.with_anchors(modalities, extended.private)
            elif not source and recipe.agent.config.private_features:
                extended = extended.with_private_features(modalities)
            perception = store_value(extended, perception, extended.anchors)
        pretrains = recipe.agent_memory and config.pretrains_memory and not source
        device = identify_device(recipe, recipe.agent, recipe.agent_memory)
        initial = self.build_untrained_policy(perception)
        memory = self.train_memory(perception, modalities) if pretrains else None
        settings = list(recipe.tasks), sorted(modalities), config.trains_jointly, dropout
        stage = AgentStage(
            self.seed, device, initial, perception, memory, recipe.world, *settings, source
        )
        stored = self._runner.run_stage("agent", stage)
        pipeline = Stored(copy_if_maskable(perception.value), perception.key)
        policy = self.build_untrained_policy(pipeline).value
        load_stage_weights(stage.get_networks(policy), stored)
        self._training_states.append((policy.agent, stored.value / TRAINING_FILE))
        # Record only the first agent's curve, because any later agent is a control.
        if not self.result.curves and (points := compute_learning_curve(recipe, stored.records)):
            self.add_curve("Capped mean score in training (%)", "decisions", points)
        return Stored(policy, stored.key)

    def initialize_encoder(self, pairs: Stored[Pairs]) -> Stored[Perception]:
        """Return the recipe's encoder for the modalities of `pairs`, with random weights.

        Only its feature scaling and health model are fitted, on `pairs`.
        """
        return student_stages.initialize_encoder(self.recipe, self.seed, pairs)

    def build_student(
        self, perception: Stored[Perception], modalities: Collection[str] | None = None
    ) -> Stored[Policy]:
        """Return a policy on `perception` with the recipe's untrained student and any memory.

        If `modalities` is given, the policy ignores the others.
        """
        return student_stages.build_student(self.recipe, self.seed, perception, modalities)

    def train_student(
        self,
        student: Stored[Policy],
        demonstrations: Sequence[Stored[Demonstrations]],
        subsets: Sequence[Collection[str]],
        name: str = "student",
    ) -> Stored[Policy]:
        """Run `mb.train_student` on a copy of `student` as the stage `name`, and return it."""
        device = identify_device(self.recipe, self.recipe.student)
        args = student, list(demonstrations), [sorted(subset) for subset in subsets]
        return student_stages.ImitationStage(self.seed, device, *args).run(self._runner, name)

    def split_logs(self) -> LoggedData:
        """Read `data.path` with its actions, and split it as the `ImitationConfig` specifies."""
        spec = self._continued.value.policy.spec if self._continued else None
        return load_logged_data(
            self.recipe, self._runner, self.collect(self.recipe.modalities), spec
        )

    def clone_actions(
        self,
        perception: Stored[Perception],
        data: LoggedData,
        subsets: Sequence[Collection[str]],
        frozen: bool = False,
    ) -> Stored[Policy]:
        """Train a student on `data` from each of `subsets`, the first of which is the largest.

        Its encoder trains too, unless `frozen`.
        """
        recipe = student_stages.replace_encoder_lr_scale(self.recipe, 0) if frozen else self.recipe
        if frozen:  # As in `train_agent`, an untrained modality must not disturb the trained ones.
            anchored = perception.value.with_anchors(subsets[0], perception.value.private)
            perception = store_value(anchored, perception, anchored.anchors)
        args = recipe, self.seed, perception, recipe.policy_modalities, data.spec
        student = student_stages.build_student(*args)
        if self._continued:
            self._continued.value.copy_weights(student.value)
            student = store_value(student.value, student, self._continued)
        return self.train_student(student, [data.demonstrations], subsets)

    def clone_directly(self, data: LoggedData, modalities: Collection[str]) -> Stored[Policy]:
        """Train a control: a student of `data` that observes only `modalities`, from scratch."""
        recipe = student_stages.replace_encoder_lr_scale(self.recipe, 1)
        args = recipe, self.seed, self.initialize_encoder(data.pairs), modalities, data.spec
        student = student_stages.build_student(*args)
        return self.train_student(student, [data.demonstrations], [modalities], "direct")

    def evaluate_offline(self, data: LoggedData, conditions: Sequence[Condition]) -> None:
        """Score the students of `conditions` on the held-out episodes of `data`, beside controls.

        The first is also scored under the recipe's faults.
        """
        evaluate_offline(self.recipe, self._runner, data, conditions)

    def load_teacher(
        self, source: TeacherConfig | Stored[Policy], modalities: Collection[str] | None = None
    ) -> Stored[Teacher]:
        """Return the teacher of a config, or an earlier stage's policy acting on `modalities`.

        A config's teacher plays a few steps as a check, so load it before any training.
        `modalities` defaults to `protocol.train`.
        """
        modalities = modalities or self.recipe.protocol.config.train
        return load_recipe_teacher(self.recipe, self.seed, source, modalities)

    def collect_demonstrations(
        self,
        teacher: Stored[Teacher],
        student: Stored[Policy] | None,
        settings: LabelingSettings,
        round_index: int = 0,
    ) -> Stored[Demonstrations]:
        """Record frames while `student`, or else `teacher`, acts, with the labels of `teacher`."""
        args = self.recipe, self.seed, teacher, student, settings, round_index
        return distillation.LabelingStage.from_recipe(*args).run(self._runner)

    def label_pairs(
        self, teacher: Stored[Policy], pairs: Stored[Pairs], temperature: float
    ) -> Stored[Demonstrations]:
        """Label `pairs` with a `teacher` that acts on `protocol.train` and has no memory."""
        train, repeat = (
            sorted(self.recipe.protocol.config.train),
            teacher.value.controller.action_repeat,
        )
        args = teacher, train, pairs, repeat if self.recipe.memory else 1, temperature
        return distillation.PairLabelingStage(self.seed, *args).run(self._runner)

    def finetune_student(
        self,
        student: Stored[Policy],
        subsets: Sequence[Collection[str]],
        teacher: Stored[Teacher],
        pipeline: Stored[ObservationPipeline],
        config: FinetuneConfig,
        temperature: float,
    ) -> Stored[Policy]:
        """Fine-tune `student` by PPO, with a critic on `protocol.train` via `pipeline`."""
        device, train = identify_device(self.recipe), sorted(self.recipe.protocol.config.train)
        inputs = student, self.recipe.world, [sorted(subset) for subset in subsets], teacher
        args = *inputs, pipeline, train, config, temperature
        return distillation.FinetuningStage(self.seed, device, *args).run(self._runner, "finetune")

    def fit_health_model(
        self, student: Stored[Policy], demonstrations: Sequence[Stored[Demonstrations]]
    ) -> Stored[Policy]:
        """Return `student` with a health model that is fitted on all of `demonstrations`."""
        return student_stages.refit_health_model(student, demonstrations, self.seed)

    def validate_policy(
        self, policy: Stored[Policy], tests: Sequence[Collection[str]], episodes: int, name: str
    ) -> list[list[Episode]]:
        """Return `episodes` validation episodes for each of `tests`, from the stage `name`."""
        subsets = [sorted(test) for test in tests]
        args = self.recipe.world, policy, policy.value.controller.fallback, subsets, episodes
        return distillation.ValidationStage(self.seed, *args).run(self._runner, name)

    def warn(self, stage: str, text: str) -> None:
        """Log `text`, and add it to the results as a warning of `stage`."""
        self._runner.record_warnings(stage, [text])

    def add_curve(
        self, name: str, along: str, points: Sequence[tuple[float, float | None]]
    ) -> None:
        """Add the metric `name` to the results, as (x, y) `points` with x-axis label `along`."""
        self.result.curves.append(Curve(self.seed, name, along, list(points)))

    def controls(
        self, perception: Stored[Perception | RawSenses], tests: Sequence[Sequence[str]]
    ) -> list[Condition]:
        """Return baseline conditions: the untrained policy on each of `tests`, and random actions.

        With `agent.from`, its policy is one too. The list is empty if `protocol.controls` is false.
        """
        if not self.recipe.protocol.config.controls:
            return []
        initial = self.build_untrained_policy(perception)
        # A control is never deployed, so its false alarms would only be misleading warnings.
        untrained = Stored(initial.value.with_fallback(health_model=False), initial.key)
        conditions = [Condition("untrained", untrained, test=test) for test in tests]
        if continued := self._continued:
            policy, train = continued.value.policy, self.recipe.protocol.config.train
            policy = self._build_policy(
                policy.controller.perception, policy.agent, policy.controller.memory
            )
            source = store_value(policy, continued)
            conditions += [Condition("source", source, train, test) for test in tests]
        return [*conditions, Condition("random")]

    def evaluate(self, conditions: Sequence[Condition]) -> None:
        """Evaluate `conditions` on the same held-out episodes, and add a result row for each.

        The first policy that a trial evaluates is also evaluated under the recipe's faults.
        Its method gets the sensor audit when the protocol returns.
        """
        if self._continued:  # A test on what the source trained on is not zero-shot.
            inherited = self._continued.value.modalities
            conditions = [
                replace(x, train=sorted({*x.train, *inherited}))
                if x.method in (self.method, "source") and not inherited <= set(x.train)
                else x
                for x in conditions
            ]
        had_policy = any(row["test"] for row in self.result.rows)
        self._run_evaluation("evaluate", conditions)
        if not had_policy and (faults := scoring.build_fault_conditions(self.recipe, conditions)):
            self._run_evaluation("faults", faults)

    def _run_evaluation(self, name: str, conditions: Sequence[Condition]) -> None:
        stage = scoring.EvaluationStage.from_recipe(self.recipe, self.seed, conditions)
        stored = self._runner.run_stage(name, stage)
        evaluations = scoring.read_evaluations(stored.value)
        self.evaluated += scoring.group_by_condition(conditions, evaluations)
        rows = scoring.add_result_rows(self.result, self.recipe, conditions, evaluations)
        scoring.notify_scores(self._runner.create_monitor(name), self.recipe, rows, stored.cached)

    def save(self, policy: Stored[Policy]) -> None:
        """Set `policy` as the one written to this seed's output directory."""
        self.result.policy = policy.value.to_bytes(self.recipe.registry)
        files = [file for agent, file in self._training_states if agent is policy.value.agent]
        self.result.training_state = dump_training_state(files[0], policy.value) if files else None

    def save_encoder(self, perception: Stored[Perception]) -> None:
        """Save `perception` alone, for a protocol with no policy. A policy includes its encoder."""
        self.result.encoder = dump_encoder(perception.value, self.recipe.registry)
