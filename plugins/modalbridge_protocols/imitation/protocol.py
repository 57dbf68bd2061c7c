"""Behavior cloning from logs, with no simulator."""

import modalbridge as mb

from . import ImitationProtocolConfig


class Imitation(mb.TransferProtocol):
    """Trains one policy on the training episodes, and reads the others only for evaluation."""

    config: ImitationProtocolConfig

    def run(self, trial: mb.Trial) -> None:
        """Clone the actions, and score the policy offline and in any world."""
        config, recipe, train = self.config, trial.recipe, sorted(self.config.train)
        data, tests = trial.split_logs(), list(map(sorted, config.get_test_sets(recipe.modalities)))
        has_latent = config.start == "latent" or config.needs_latent(recipe)
        perception = (trial.train_encoder if has_latent else trial.initialize_encoder)(data.pairs)
        if config.refit_steps and not recipe.agent_from:
            perception = trial.refit(
                perception, data.pairs, train, config.refit_steps, config.refit_rate
            )
        # Sensor dropout: each sample observes `train`, a test subset within it, or one modality,
        # to which the policy may fall back even if it is not tested.
        singles = [sorted([*recipe.context, x]) for x in train if x not in recipe.context]
        candidates = tests + [single for single in singles if single not in tests]
        subsets = [train, *(subset for subset in candidates if set(subset) < set(train))]
        # Training the encoder would move the latent of `train` away from the others'.
        policy = trial.clone_actions(perception, data, subsets, config.is_zero_shot(recipe))
        trial.save(policy)

        conditions = [mb.Condition(trial.method, policy, train, test) for test in tests]
        controls = []
        for test in tests if config.controls else []:
            is_same_policy = subsets == [test] and not has_latent
            if recipe.required_inputs.is_met_by(test) and not is_same_policy:
                controls.append(
                    mb.Condition("direct", trial.clone_directly(data, test), test, test)
                )
        offline = [x for x in conditions if recipe.required_inputs.is_met_by(x.test)]
        trial.evaluate_offline(data, offline + controls)
        if recipe.chosen_world:
            trial.evaluate(conditions + controls + trial.controls(perception, tests))
