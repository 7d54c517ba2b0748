"""Load a model in as little host memory as the plan counted. Every rank still has all of its weights.

transformers maps a weight that it can use as it is stored. One that it converts, fuses or quantises is a private
copy on each rank. Here each such weight becomes the node's one copy as soon as it is made.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from accelerate.utils import patch_environment

from ckptlaunch.common import patching
from ckptlaunch.runtime.rank import Rank
from ckptlaunch.runtime.shared_tensors import SharedTensors, can_share


@contextmanager
def sharing_weights(rank: Rank) -> Iterator[None]:
    """Has the ranks of a node share the weights that `from_pretrained` makes meanwhile, if the plan counts on it."""
    if not (rank.is_launched and rank.spec.shares_loaded_weights):
        yield
        return
    if not can_share():
        _say_unshared(rank, "this system has no files in memory")
        yield
        return
    node = SharedTensors()
    variables = {
        "HF_DEACTIVATE_ASYNC_LOAD": "true",  # its threads would convert the whole model ahead
        "FSDP_CPU_RAM_EFFICIENT_LOADING": "false",  # older releases would fill the other ranks with zeros
    }
    converting = patching.around(
        "transformers.core_model_loading:WeightRenaming.convert",
        "transformers.core_model_loading:WeightConverter.convert",
    )
    with patch_environment(**variables), converting(partial(_convert_and_share, node)):
        yield
    if node.failure:
        _say_unshared(rank, node.failure)


def _say_unshared(rank: Rank, why: str) -> None:
    rank.say(
        f"the ranks cannot share their weights ({why}), so loading may need more host memory than planned"
    )


def _convert_and_share(node: SharedTensors, convert: Any, mapping: Any, name: str, **kwargs: Any) -> Any:
    # These are far larger than any other weight, so only one rank at a time has a copy of its own.
    with node.turn() if _is_vocabulary_matrix(kwargs.get("model"), name) else nullcontext():
        result = convert(mapping, name, **kwargs)
        made = result[0] if isinstance(result, tuple) else result  # transformers 5.0 adds the errors
        for target, value in made.items():
            weight = value[0] if isinstance(value, list) else value
            node.share(target, weight)
            if (quant_state := getattr(weight, "quant_state", None)) is not None:
                node.share(f"{target}.absmax", quant_state.absmax)
    return result


def _is_vocabulary_matrix(model: Any, name: str) -> bool:
    try:
        module = model.get_submodule(name.rpartition(".")[0])
    except AttributeError:
        return False
    return isinstance(module, torch.nn.Embedding) or module is model.get_output_embeddings()


def keep_quantised_weights_on_host() -> None:
    """transformers would put the whole 4-bit model on the card. Here each weight goes there only to be packed."""
    patching.replace(
        "transformers.quantizers.quantizer_bnb_4bit:Bnb4BitHfQuantizer.update_device_map",
        by=lambda *_: {"": "cpu"},
    )
    if torch.cuda.is_available():
        patching.around("transformers.integrations.bitsandbytes:Bnb4bitQuantize.convert")(_quantise_on_card)


def _quantise_on_card(convert: Any, operation: Any, input_dict: dict[str, Any], **kwargs: Any) -> Any:
    card = torch.device("cuda", torch.cuda.current_device())
    for name in input_dict:  # in place, so that the host's copy goes now
        input_dict[name] = [weight.to(card) for weight in _as_list(input_dict[name])]
    packed = convert(operation, input_dict, **kwargs)
    for weight in packed.values():
        weight.data = weight.data.cpu()
        weight.quant_state.to("cpu")
    return packed


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
