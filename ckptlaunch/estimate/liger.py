"""Which plain layers `kernels: liger` replaces in each family, as liger-kernel 0.8 patches a loaded model.

Its fused experts, and the norms inside attention, are counted as the plain code: earlier releases leave them alone.
"""

from typing import NamedTuple

from ckptlaunch.spec import Training


class LigerLayers(NamedTuple):
    norms: bool = False  # those of the residual stream
    rotary: bool = False
    gates: bool = False  # the activation and product of a dense MLP


NO_LIGER_LAYERS = LigerLayers()

_WITH_EVERY_LAYER = (
    "llama",
    "mistral",
    "mixtral",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "phi3",
    "granite",
    "olmo2",
    "olmo3",
    "gemma",
    "gemma2",
    "gemma3",
    "gemma3_text",
)
_OF_MODEL_TYPE = {
    **dict.fromkeys(_WITH_EVERY_LAYER, LigerLayers(norms=True, rotary=True, gates=True)),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3"), LigerLayers(norms=True, gates=True)),
    "gpt_oss": LigerLayers(norms=True, rotary=True),
}


def liger_layers_of(training: Training, model_type: str) -> LigerLayers:
    if training.kernels != "liger":
        return NO_LIGER_LAYERS
    layers = _OF_MODEL_TYPE.get(model_type, NO_LIGER_LAYERS)
    return layers if training.has("liger_fuses_mlps") else layers._replace(gates=False)
