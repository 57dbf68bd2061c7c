"""Mode and gradient switches that leave a plugin's frozen parameters and statistics unchanged."""

from torch import nn


def set_training_mode[M: nn.Module](module: M, mode: bool = True) -> M:
    """Call `module.train(mode)`, but keep each submodule whose parameters are all frozen in eval.

    Batch norm would otherwise update its running statistics, which no `requires_grad` controls.
    """
    for submodule in module.train(mode).modules():
        if {parameter.requires_grad for parameter in submodule.parameters()} == {False}:
            submodule.eval()
    return module


def disable_gradients(module: nn.Module) -> None:
    """Freeze `module`, and record its trainable parameters for `restore_gradients`."""
    if names := tuple(name for name, x in module.named_parameters() if x.requires_grad):
        vars(module)["_trainable_names"] = names
    module.requires_grad_(False)


def restore_gradients(module: nn.Module) -> list[nn.Parameter]:
    """Undo `disable_gradients`, and return the trainable parameters of `module`.

    If the caller has since unfrozen any parameter, its `requires_grad` flags are kept instead.
    """
    if not any(parameter.requires_grad for parameter in module.parameters()):
        for name in vars(module).get("_trainable_names", ()):
            module.get_parameter(name).requires_grad_(True)
    return [parameter for parameter in module.parameters() if parameter.requires_grad]
