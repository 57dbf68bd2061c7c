"""Loads a recipe's teacher, keyed by the content of its files and code."""

from collections.abc import Collection

from ..artifacts.stage_cache import Stored, compute_digest
from ..config.references import ANY_DIRECTORY
from ..config.teacher import TeacherConfig
from ..data.logs.files import hash_file_contents
from ..inference.policy import Policy
from ..recipes.recipe import Recipe
from ..recipes.teacher_checks import list_teacher_files, read_training_modalities
from ..teachers.base import Teacher
from ..teachers.loading import check_teacher_rollout, load_teacher
from ..teachers.policy import PolicyTeacher
from ..utils.errors import InputError, RecipeError
from ..utils.seeds import SeedPurpose, get_episode_seeds
from .fingerprint import compute_source_fingerprint

_LIBRARIES = {"sb3": ["stable_baselines3", "sb3_contrib"], "onnx": ["onnxruntime"]}


def hash_teacher(config: TeacherConfig, seeds: Collection[int]) -> str:
    """Hash the settings, files and code of the teacher that `config` selects for `seeds`."""
    files = list_teacher_files(config, seeds)
    is_saved_policy = config.kind == "policy" and not config.modalities
    modalities = [read_training_modalities(file) for file in files if is_saved_policy]
    if config.kind == "onnx":  # An exporter may put the weights in MODEL.onnx.data.
        files += sorted(x for x in files[0].parent.iterdir() if x.name == f"{files[0].name}.data")
    excluded = {"path", "vec_normalize"} if config.vec_normalize else {"path"}
    settings = config.model_dump(exclude=excluded, context={"directory": ANY_DIRECTORY})
    code = compute_source_fingerprint(config.modules(), _LIBRARIES.get(config.kind, []))
    contents = [digest for _, digest in hash_file_contents(files)]
    return compute_digest([settings, contents, modalities, code])


def load_recipe_teacher(
    recipe: Recipe, seed: int, source: TeacherConfig | Stored[Policy], modalities: Collection[str]
) -> Stored[Teacher]:
    """Implement `Trial.load_teacher`."""
    spec, repeat = recipe.world.config.resolve_spec(), recipe.world.config.action_repeat
    teacher: Teacher
    if isinstance(source, Stored):
        teacher = PolicyTeacher(source.value, modalities, spec, repeat)
        return Stored(teacher, compute_digest([source.key, sorted(modalities)]))
    try:
        options = {"action_repeat": repeat, "seed": seed, "registry": recipe.registry}
        teacher = load_teacher(source, spec, **options)  # type: ignore[arg-type]
        check_teacher_rollout(teacher, recipe.world, get_episode_seeds(seed, SeedPurpose.DATA))
    except InputError as error:
        raise RecipeError(f"{recipe.name}: protocol.teacher: {error}") from error
    return Stored(teacher, hash_teacher(source, [seed]))
