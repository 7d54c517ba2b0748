"""Find a model's repeated blocks, and hand their checkpointing over to the plan."""

from torch import nn


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """Lists the members of a model's stacks. A vision tower beside a language model is left out."""
    language_models = (module for name, module in model.named_modules() if name.endswith("language_model"))
    return [block for stack in find_stacks(next(language_models, model)) for block in stack]


def find_stacks(module: nn.Module) -> list[nn.ModuleList | nn.Sequential]:
    """Finds the outermost lists whose members are of one class, or are each made of several layers."""
    if isinstance(module, nn.ModuleList | nn.Sequential) and len(module) > 0:
        all_have_layers = all(next(block.children(), None) is not None for block in module)
        all_alike = len(module) > 1 and len({type(block) for block in module}) == 1
        if (all_have_layers and isinstance(module, nn.ModuleList)) or all_alike:
            return [module]
    return [stack for child in module.children() for stack in find_stacks(child)]


def checkpoints_itself(model: nn.Module) -> bool:
    """Whether transformers' checkpointing is on."""
    return any(vars(module).get("gradient_checkpointing") is True for module in model.modules())


def stop_own_checkpointing(model: nn.Module) -> None:
    """Switches transformers' checkpointing off."""
    for module in model.modules():
        if vars(module).get("gradient_checkpointing") is True:
            vars(module)["gradient_checkpointing"] = False
