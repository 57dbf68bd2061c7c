"""Loads the policy of `agent.from`, and reads and writes the training state beside a policy."""

from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import load_file, save
from torch import Tensor

from ..artifacts.results import RESULTS, Result
from ..artifacts.stage_cache import Stored, compute_digest
from ..artifacts.weight_headers import TRAINING_FILE, find_policy_files_by_seed, read_metadata
from ..config.models import StudentConfig
from ..inference.checksum import compute_checksum
from ..inference.policy import Policy
from ..inference.policy_files import read_verified_file
from ..recipes.recipe import Recipe
from ..training.continuation import TrainingState
from ..utils.errors import InputError
from ..utils.formats import WEIGHTS_FORMAT


@dataclass(frozen=True)
class SourcePolicy:
    """A finished `policy`, any saved `tensors` of its `TrainingState`, and its training inputs."""

    policy: Policy
    tensors: dict[str, Tensor]
    modalities: set[str]

    def copy_weights(self, target: Policy) -> TrainingState:
        """Load the actor and memory into `target`, and return the state to continue from."""
        agent, memory = self.policy.agent, self.policy.controller.memory
        try:
            target.agent.load_actor(agent)
        except RuntimeError as error:
            saved, current = agent.config.model_dump(), target.agent.config.model_dump()
            keys = [f"agent.{key}" for key in saved if saved[key] != current.get(key)]
            raise InputError(
                f"The actor of agent.from has other layers than the recipe's. Remove the keys "
                f"that change them, among {keys}."
            ) from error
        if memory and target.controller.memory:
            target.controller.memory.load_state_dict(memory.state_dict())
        is_student = isinstance(agent.config, StudentConfig)
        return TrainingState(self.tensors, 0 if is_student else agent.config.steps)


def hash_source_files(directory: str, seed: int) -> str:
    """Hash the policy and training state of `seed` in `directory`, by their stored checksums."""
    files = filter(Path.is_file, _get_source_files(directory, seed))
    return compute_digest([read_metadata(file).get("sha256") for file in files])


def load_source_policy(recipe: Recipe, seed: int) -> Stored[SourcePolicy] | None:
    """Return the policy that `seed` of `recipe` continues, or None without `agent.from`."""
    if recipe.agent_from is None:
        return None
    policy_file, training_file = _get_source_files(recipe.agent_from, seed)
    policy, tensors = Policy.load(policy_file.parent, registry=recipe.registry), {}
    if training_file.is_file():
        actor_hash, saved = read_verified_file(training_file)
        tensors = saved if actor_hash == _hash_actor(policy) else {}
    source = SourcePolicy(policy, tensors, _find_training_modalities(policy, policy_file))
    return Stored(source, hash_source_files(recipe.agent_from, seed))


def _find_training_modalities(policy: Policy, policy_file: Path) -> set[str]:
    """Return what `policy` trained on, by its run's results, which include any earlier source."""
    seed_directory = policy_file.parent.parent
    if seed_directory.name.startswith("seed-") and (seed_directory.parent / RESULTS).is_file():
        rows = Result.load(seed_directory.parent).rows[:1]
        return {name for row in rows for name in row["train"] if name in policy.modalities.names}
    if isinstance(policy.agent.config, StudentConfig):
        return set(policy.modalities)
    return set(getattr(policy.controller.perception, "anchors", []))


def dump_training_state(stage_file: Path, policy: Policy) -> bytes:
    """Serialize the tensors in `stage_file`, with a hash of their actor, that of `policy`."""
    header, tensors = _hash_actor(policy), load_file(stage_file)
    metadata = {"format": str(WEIGHTS_FORMAT), Path(TRAINING_FILE).stem: header}
    return save(tensors, metadata | {"sha256": compute_checksum(header, tensors)})


def _get_source_files(directory: str, seed: int) -> tuple[Path, Path]:
    policy_file = find_policy_files_by_seed(Path(directory), [seed])[seed]
    return policy_file, policy_file.parent.parent / TRAINING_FILE


def _hash_actor(policy: Policy) -> str:
    return compute_checksum("", policy.agent.actor.state_dict())
