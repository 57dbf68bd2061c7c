"""Teacher-student distillation with DAgger (Ross, Gordon and Bagnell, AISTATS 2011)."""

from dataclasses import dataclass, field
from functools import cached_property
from math import sqrt
from statistics import fmean, stdev

import modalbridge as mb

from . import DistillConfig

# Fine-tuning is undone if it lowers the validation return by more than this many standard errors.
MAX_REGRESSION_ERRORS = 2


class Distill(mb.TransferProtocol):
    """Trains one student on the test modalities, from a teacher that observes `train`."""

    config: DistillConfig

    def run(self, trial: mb.Trial) -> None:
        """Obtain the teacher, run the rounds and any fine-tuning, and evaluate."""
        _Distillation(self.config, trial).run()


@dataclass
class _Distillation:
    """One seed's labeled data, frame counts and validation episodes."""

    config: DistillConfig
    trial: mb.Trial
    data: list[mb.Stored[mb.Demonstrations]] = field(default_factory=list)
    frame_count: int = 0
    label_count: int = 0
    validations: list[tuple[int, list[list[mb.Episode]]]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.tests = self.config.get_test_sets(self.trial.recipe.modalities)
        self.modalities = sorted({name for test in self.tests for name in test})
        can_act_on = self.trial.recipe.required_inputs.is_met_by
        self.subsets = [sorted(test) for test in self.tests if can_act_on(test)]
        # A deployed policy uses every modality that it is given, so it also learns their union.
        self.subsets += [] if self.modalities in self.subsets else [self.modalities]

    def run(self) -> None:
        config, trial, train = self.config, self.trial, self.config.train
        external = trial.load_teacher(config.teacher) if config.teacher else None
        if external:
            policy, teacher = None, external
            conditions = [mb.Condition("teacher", None, train, train, teacher=external)]
        else:
            policy = trial.train_agent(self.encoder, train)
            teacher = trial.load_teacher(policy)
            conditions = [mb.Condition("teacher", policy, train, train)]
        perception = self.prepare_latent(policy) if config.start == "latent" else None
        if perception and policy and config.controls:
            zero_shot = trial.replace_encoder(policy, perception)
            conditions += [mb.Condition("zero-shot", zero_shot, train, x) for x in self.tests]

        perception, student = self.run_rounds(teacher, perception)
        seen = sorted({*train, *self.modalities})
        if config.finetune:
            if config.controls:
                conditions += [mb.Condition("unfinetuned", student, seen, x) for x in self.tests]
            student = self.finetune(student, teacher, policy, config.finetune)
        if config.start == "scratch":  # The first round alone misses the states of a student.
            student = trial.fit_health_model(student, self.data)
        trial.save(student)
        self.add_curves()

        results = [mb.Condition(trial.method, student, seen, test) for test in self.tests]
        trial.evaluate(results + conditions + trial.controls(perception, self.tests))
        for row in trial.result.rows:
            if row["method"] == trial.method:
                row["test_sensor_frames"] = self.frame_count
                row["labeled_frames"] = self.label_count

    @cached_property
    def encoder(self) -> mb.Stored[mb.Perception]:
        """The shared latent's encoder, trained only if the teacher or the student needs it."""
        return self.trial.train_encoder()

    def prepare_latent(self, teacher: mb.Stored[mb.Policy] | None) -> mb.Stored[mb.Perception]:
        """Return the encoder after any refit, and label its pairs if the config says so."""
        config, trial, perception = self.config, self.trial, self.encoder
        is_reused = trial.recipe.encoder_from or trial.recipe.agent_from
        if is_reused and not (config.refit_steps or config.label_pairs):
            return perception
        pairs = trial.collect(trial.recipe.modalities)
        self.frame_count += len(pairs.value)
        if teacher and config.label_pairs:
            self.add_data(trial.label_pairs(teacher, pairs, config.temperature))
        if steps := config.refit_steps:
            return trial.refit(perception, pairs, config.train, steps, config.refit_rate)
        return perception

    def add_data(self, data: mb.Stored[mb.Demonstrations]) -> None:
        self.data.append(data)
        self.label_count += len(data.value)

    def run_rounds(
        self, teacher: mb.Stored[mb.Teacher], perception: mb.Stored[mb.Perception] | None
    ) -> tuple[mb.Stored[mb.Perception], mb.Stored[mb.Policy]]:
        """Run DAgger from `perception`, or else random weights. Return that, and the student."""
        config, trial, student = self.config, self.trial, None
        for index in range(config.rounds):
            frames = (config.frames + index) // config.rounds  # These sum to `config.frames`.
            settings = mb.LabelingSettings(
                frames, self.subsets, config.random_share, config.temperature
            )
            self.add_data(data := trial.collect_demonstrations(teacher, student, settings, index))
            self.frame_count += frames
            perception = perception or trial.initialize_encoder(
                mb.Stored(data.value.pairs, data.key)
            )
            student = student or trial.build_student(perception, self.modalities)
            student = trial.train_student(student, self.data, self.subsets, f"student_{index + 1}")
            self.validate(student, f"validation_{index + 1}")
        assert perception is not None
        assert student is not None
        return perception, student

    def finetune(
        self,
        student: mb.Stored[mb.Policy],
        teacher: mb.Stored[mb.Teacher],
        policy: mb.Stored[mb.Policy] | None,
        settings: mb.FinetuneConfig,
    ) -> mb.Stored[mb.Policy]:
        """Return the fine-tuned `student`, unless that is clearly worse in validation."""
        config, trial = self.config, self.trial
        pipeline = (
            mb.Stored(policy.value.controller.perception, policy.key)
            if policy
            else trial.fit_scaling(trial.collect(config.train))
        )
        arguments = self.subsets, teacher, pipeline, settings, config.temperature
        tuned = trial.finetune_student(student, *arguments)
        repeat = trial.recipe.world.config.action_repeat
        self.frame_count += settings.rollout_count * settings.rollout_size * repeat
        self.label_count += settings.labeled_rollout_count * settings.rollout_size
        self.validate(tuned, "validation_finetuned")
        if config.validation_episodes < 2:
            return tuned
        before, after = ([x for test in tests for x in test] for _, tests in self.validations[-2:])
        losses = [x.total_reward - y.total_reward for x, y in zip(before, after, strict=True)]
        if (loss := fmean(losses)) <= MAX_REGRESSION_ERRORS * stdev(losses) / sqrt(len(losses)):
            return tuned
        trial.warn(
            "finetune",
            f"Fine-tuning lowered the validation return by {loss:.3g}, so the student from before "
            "it is kept. Lower protocol.finetune.learning_rate, or raise its imitation_weight.",
        )
        return student

    def validate(self, student: mb.Stored[mb.Policy], name: str) -> None:
        if count := self.config.validation_episodes:
            episodes = self.trial.validate_policy(student, self.tests, count, name)
            self.validations.append((self.label_count, episodes))

    def add_curves(self) -> None:
        """Add each test's validation score after every round, by the labels used so far."""
        rounds = self.validations[: self.config.rounds]
        for index, test in enumerate(self.tests if rounds else []):
            name, along = "+".join(test), "teacher-labeled frames"
            points = [(count, episodes[index]) for count, episodes in rounds]
            returns = [(count, fmean(x.total_reward for x in xs)) for count, xs in points]
            self.trial.add_curve(f"Validation return with {name}", along, returns)
            if any(x.won is not None for _, xs in points for x in xs):
                wins = [(count, 100 * fmean(bool(x.won) for x in xs)) for count, xs in points]
                self.trial.add_curve(f"Validation wins (%) with {name}", along, wins)
