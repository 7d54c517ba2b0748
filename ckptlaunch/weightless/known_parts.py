"""Find the parts of a model that the estimator replays itself, and have a recorder stand in for them."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AttentionMaskInterface

from ckptlaunch.common import patching
from ckptlaunch.libraries.versions import installed_has
from ckptlaunch.models.trace_protocol import Setting
from ckptlaunch.weightless.fake import DTYPES
from ckptlaunch.weightless.hollow import hollow, is_view
from ckptlaunch.weightless.unit_log import Recorder
from ckptlaunch.weightless.weight_lists import WeightLists

_LLAMA_NORM = ["_to_copy", "pow", "mean", "add", "rsqrt", "mul", "_to_copy", "mul"]
_ACTIVATIONS = ("silu", "gelu", "relu")
_ALWAYS_MASKED = 1  # as a window: every length reaches it


class _Operations(TorchDispatchMode):
    """Lists the operations that make a tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not is_view(func):
            self.names.append(func.overloadpacket.__name__.replace("addmm", "mm"))
        return func(*args, **(kwargs or {}))


def _tried(module: nn.Module, size: int) -> tuple[list[str], list[nn.Module]]:
    """The operations of a module on the meta device, and its children in the order in which it calls them."""
    called: list[nn.Module] = []
    hooks = [
        child.register_forward_pre_hook(lambda child, _: called.append(child)) for child in module.children()
    ]
    x = torch.empty(1, 1, size, dtype=next(module.parameters()).dtype, device="meta")
    try:
        with torch.no_grad(), _Operations() as operations:
            gives_a_tensor = isinstance(module(x), torch.Tensor)
    except Exception:  # it takes other arguments, so it is not the part that it might have been
        return [], []
    finally:
        for hook in hooks:
            hook.remove()
    return (operations.names, called) if gives_a_tensor else ([], [])


def norm_part(module: nn.Module) -> dict[str, Any] | None:
    """Describes an RMSNorm that computes as Llama's does, and that the hub's kernel would replace."""
    weight = getattr(module, "weight", None)
    if getattr(module, "kernel_layer_name", None) != "RMSNorm" or weight is None:
        return None
    operations, _ = _tried(module, weight.shape[-1])
    return {"kind": "norm", "size": weight.numel()} if operations == _LLAMA_NORM else None


def mlp_part(module: nn.Module, lists: WeightLists) -> dict[str, Any] | None:
    """Describes an MLP of two or three plain linear layers, whatever their names."""
    layers = [child for child in module.children() if type(child) is nn.Linear]
    if len(layers) not in (2, 3) or len(list(module.parameters())) > 2 * len(layers):
        return None
    hidden = min(layer.in_features for layer in layers)
    operations, called = _tried(module, hidden)
    activation = next((name for name in operations if name in _ACTIVATIONS), None)
    linears = [lists.linears[layer] for layer in called if layer in layers]
    part = {"kind": "mlp", "activation": activation}
    if operations == ["mm", activation, "mm", "mul", "mm"] and len(linears) == 3:
        return part | dict(zip(("gate", "up", "down"), linears, strict=True))
    if operations in (["mm", activation, "mm"], ["mm", activation, "mul", "mm"]) and len(linears) == 2:
        return part | {"up": linears[0], "down": linears[1], "gate_in_up": "mul" in operations}
    return None


class KnownParts:
    """While it is installed, each known part only tells the recorder that it was called."""

    def __init__(
        self,
        recorder: Recorder,
        lists: WeightLists,
        modules: dict[nn.Module, dict[str, Any]],
        setting: Setting,
    ) -> None:
        self.block: nn.Module | None = None  # the one that is running
        self.length = 0  # of the sequences in this pass
        self.has_own_attention = False
        # The window of each mask that transformers made, by its address.
        self.masks: dict[int, int | None] = {}
        self._recorder = recorder
        self._lists = lists
        self._modules = modules
        self._setting = setting

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for patch in self._patches():
                stack.enter_context(patch)
            for module, part in self._modules.items():
                vars(module)["forward"] = partial(self._norm if part["kind"] == "norm" else self._mlp, part)
                stack.callback(vars(module).pop, "forward")
            yield

    def _patches(self) -> Iterator[Any]:
        yield patching.around("torch.nn:Linear.forward", "transformers.pytorch_utils:Conv1D.forward")(
            self._linear
        )
        yield patching.around("torch.nn:Embedding.forward")(self._embedding)
        yield patching.around("torch.nn.functional:linear")(self._product)
        yield patching.around("torch.nn.functional:scaled_dot_product_attention")(self._own_sdpa)
        yield patching.replace("transformers.integrations.moe:_grouped_mm", by=self._grouped_product)
        if installed_has("experts_summed_in_chunks"):
            yield patching.replace("transformers.integrations.moe:_weighted_sum", by=self._weighted_sum)
        if not self._setting.of_tower:  # whose sequences are not the job's, so its attention is glue
            yield patching.around("transformers:AttentionInterface.get_interface")(self._attention_function)
            yield self._masks_without_data()

    def _product_dtype(self, x: torch.Tensor) -> torch.dtype:
        return torch.bfloat16 if torch.is_autocast_enabled("cpu") else x.dtype

    def _layer_dtype(self, x: torch.Tensor) -> torch.dtype:
        return x.dtype if self._setting.linears_keep_dtype else self._product_dtype(x)

    def _linear(self, forward: Any, module: nn.Module, x: torch.Tensor) -> Any:
        layer = self._lists.linears.get(module)
        if layer is None:
            return forward(module, x)
        part = {"kind": "linear", "layer": layer, "is_head": module is self._lists.head}
        dtype = self._product_dtype(x) if part["is_head"] else self._layer_dtype(x)
        return self._recorder.call(part, [x], (*x.shape[:-1], layer["outputs"]), dtype)

    def _embedding(self, _: Any, module: Any, ids: torch.Tensor) -> Any:
        part = {
            "kind": "embedding",
            "size": module.weight.numel(),
            "of_tokens": module is self._lists.embedding,
        }
        return self._recorder.call(part, [ids], (*ids.shape, module.embedding_dim), module.weight.dtype)

    def _norm(self, part: dict[str, Any], hidden_states: torch.Tensor) -> Any:
        x = hidden_states
        dtype = torch.promote_types(x.dtype, DTYPES[self._setting.weight_width])
        return self._recorder.call(part, [x], x.shape, dtype)

    def _mlp(self, part: dict[str, Any], *args: torch.Tensor, **kwargs: torch.Tensor) -> Any:
        [x] = *args, *kwargs.values()
        return self._recorder.call(part, [x], (*x.shape[:-1], part["down"]["outputs"]), self._layer_dtype(x))

    def _product(self, linear: Any, *args: Any, **kwargs: Any) -> Any:
        """A product with a bare weight is known only if PEFT could adapt that weight, as it can a router's."""
        adaptable = self._lists.adaptable(self.block, args[1]) if len(args) > 1 else None
        if adaptable is None:
            return linear(*args, **kwargs)
        x, weight = args[:2]
        part = {"kind": "product", "weight": adaptable, "inner": x.shape[-1], "grouped": False}
        return self._recorder.call(part, [x, weight], (*x.shape[:-1], len(weight)), self._product_dtype(x))

    def _grouped_product(self, x: torch.Tensor, weight: torch.Tensor, offs: Any) -> Any:
        adaptable = self._lists.adaptable(self.block, weight)
        part = {"kind": "product", "weight": adaptable, "inner": x.shape[-1], "grouped": True}
        return self._recorder.call(part, [x, weight], (len(x), weight.shape[-1]), weight.dtype)

    def _weighted_sum(self, rows: torch.Tensor, shares: torch.Tensor) -> Any:
        shape = len(rows), rows.shape[-1]
        return self._recorder.call({"kind": "weighted_sum"}, [rows, shares], shape, rows.dtype)

    @contextlib.contextmanager
    def _masks_without_data(self) -> Iterator[None]:
        originals = {name: AttentionMaskInterface()[name] for name in ("sdpa", "eager")}
        AttentionMaskInterface.register("sdpa", partial(self._mask, is_additive=False))
        AttentionMaskInterface.register("eager", partial(self._mask, is_additive=True))
        try:
            yield
        finally:
            for name, original in originals.items():
                AttentionMaskInterface.register(name, original)

    def _mask(
        self, *, is_additive: bool, batch_size: int, q_length: int, kv_length: int, **options: Any
    ) -> Any:
        dtype = options["dtype"] if is_additive else torch.bool
        mask = hollow((batch_size, 1, q_length, kv_length), dtype)
        may_be_left_out = options.get("allow_is_causal_skip") or options.get("allow_is_bidirectional_skip")
        self.masks[mask.data_ptr()] = options.get("local_size") if may_be_left_out else _ALWAYS_MASKED
        return mask

    def _attention_function(self, find: Any, interface: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        return partial(self._attention, find(interface, name, *args, **kwargs), name)

    def _attention(self, own: Any, name: str, module: Any, *args: Any, **options: Any) -> Any:
        q, k, v, *rest = *args, *(options[key] for key in ("query", "key", "value") if key in options)
        mask = rest[0] if rest else options.get("attention_mask")
        sinks = options.get("s_aux") is not None
        softcap = options.get("softcap") is not None
        is_known = (
            (name == "sdpa" or sinks or softcap)  # for which the estimator knows that it is eager
            and (mask is None or mask.data_ptr() in self.masks)
            and options.get("position_bias") is None
            and q.shape[2] == k.shape[2] == self.length
        )
        if not is_known:
            self.has_own_attention = True
            return own(module, *args, **options)
        batch, queries, length, size = q.shape
        part = {
            "kind": "attention",
            "heads": [queries, k.shape[1], size, v.shape[-1]],
            "is_by_head": q.is_contiguous(),
            "window": None if mask is None else self.masks[mask.data_ptr()],
            "dropout": bool(options.get("dropout")),
            "softcap": softcap,
            "sinks": sinks,
        }
        shape = batch, length, queries, v.shape[-1]
        return self._recorder.call(part, [q, k, v], shape, self._product_dtype(v)), None

    def _own_sdpa(self, attend: Any, query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        """Counts the work of SDPA where it is glue. Its stand-in computes nothing."""
        self.has_own_attention = True
        pairs = query.numel() // query.shape[-1] * key.shape[-2]
        flops = 2 * pairs * (query.shape[-1] + value.shape[-1])
        self._recorder.count("attention_flops", flops)
        output = attend(query, key, value, *args, **kwargs)
        if output.requires_grad:  # backward has five products, where forward has two
            output.register_hook(lambda _: self._recorder.count("attention_flops", flops * 5 // 2))
        return output
