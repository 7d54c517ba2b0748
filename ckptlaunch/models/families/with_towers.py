"""The families that put a vision tower beside a known decoder. The tower's activations come from a trace."""

from dataclasses import replace

from ckptlaunch.models.block_parts import Linear, OpaqueBlock
from ckptlaunch.models.config import ModelConfig
from ckptlaunch.models.families.family import Family, plain_mlp
from ckptlaunch.models.families.llama_variants import LLAMA_FAMILIES
from ckptlaunch.models.shape import ModelShape
from ckptlaunch.models.vision import Vision

_COLOURS = 3


def _gemma3(config: ModelConfig) -> ModelShape | None:
    text = config.get("text_config")
    vision = config.get("vision_config")
    if not isinstance(text, dict) or not isinstance(vision, dict) or vision.get("vision_use_head", True):
        return None
    decoder = LLAMA_FAMILIES["gemma3_text"].shape(config.name, text)
    if decoder is None:
        return None
    siglip = ModelConfig(config.name, vision, defaults={"patch_size": 16, "image_size": 224})
    patches = _patches(siglip)
    images = Vision(
        patch_pixels=siglip.size("patch_size") ** 2,
        patches_per_token=max(patches // config.size("mm_tokens_per_image", 256), 1),
        tile_patches=patches,
        needs_mask=True,
    )
    projector_and_its_norm = siglip.size("hidden_size") * (decoder.hidden + 1)
    return replace(
        decoder,
        model_type=config.get("model_type"),
        tower=_siglip(siglip),
        others=OpaqueBlock(other_parameters=projector_and_its_norm),
        vision=images,
    )


def _patches(config: ModelConfig) -> int:
    return max(config.size("image_size") // config.size("patch_size"), 1) ** 2


def _siglip(config: ModelConfig) -> OpaqueBlock:
    """The weights of a SigLIP encoder."""
    hidden = config.size("hidden_size")
    patch = config.size("patch_size")
    layers = config.layers()
    attention = tuple(
        Linear(f"self_attn.{name}_proj", hidden, hidden, bias=True) for name in ("q", "k", "v", "out")
    )
    mlp = plain_mlp(config, "mlp.fc1", "mlp.fc2", hidden=hidden, width=config.size("intermediate_size"))

    patch_convolution = (_COLOURS * patch**2 + 1) * hidden
    positions = _patches(config) * hidden
    norms = (2 * layers + 1) * 2 * hidden
    linears = (
        linear._replace(path=f"model.vision_tower.encoder.layers.{layer}.{linear.name}")
        for layer in range(layers)
        for linear in attention + mlp.linears
    )
    return OpaqueBlock(linears=tuple(linears), other_parameters=patch_convolution + positions + norms)


VISION_FAMILIES = {"gemma3": Family(_gemma3)}
