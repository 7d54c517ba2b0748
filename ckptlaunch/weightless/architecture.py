"""Trace an architecture that has no formula. `models.trace_protocol` says what a trace holds."""

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import transformers
from torch import nn
from torch.utils._pytree import tree_leaves

from ckptlaunch.common import patching
from ckptlaunch.models.trace_protocol import Kind, RemoteCode, Setting, Structure, Trace, Unit
from ckptlaunch.runtime.blocks import find_stacks
from ckptlaunch.runtime.pieces import find_mlps
from ckptlaunch.runtime.pieces.splitting import split_evenly
from ckptlaunch.weightless.block_kinds import first_of_each, kinds_of
from ckptlaunch.weightless.condense import UnevenError, condensed
from ckptlaunch.weightless.cuda_paths import cuda_paths
from ckptlaunch.weightless.fake import DTYPES, config_from, meta_model
from ckptlaunch.weightless.hollow import HollowMode, hollow
from ckptlaunch.weightless.images import images_for
from ckptlaunch.weightless.known_parts import KnownParts, mlp_part, norm_part
from ckptlaunch.weightless.recurrent_kernels import kernel_packages, use_kernels_of
from ckptlaunch.weightless.unit_by_unit import Logs, UnitByUnit
from ckptlaunch.weightless.unit_log import LongLogError, Recorder
from ckptlaunch.weightless.weight_lists import WeightLists

_BATCH = 2  # with one sequence, some copies would be views
_LENGTH = 256  # a whole number of any kernel's chunks
_LENGTH_OF_A_LOOP = 16
_MOST_ENTRIES = 12 * _LENGTH  # in the log of a unit that does not loop over single tokens
_MULTIPLES = (1, 2, 3)
_USUAL_LOSSES = ("ForCausalLMLoss",)


class Architecture:
    """One model, built once and traced under any setting."""

    def __init__(self, values: Mapping[str, Any], remote: RemoteCode | None, *, eager: bool) -> None:
        self.model = _build(values, remote, eager=eager).train()
        self._lists = WeightLists(self.model)
        self._kinds = kinds_of(self._lists.blocks, _layer_types(self.model))
        others = [block for stack in find_stacks(self.model) for block in stack if block not in self._kinds]
        self._tower_kinds = kinds_of(others, _tower_layer_types(self.model, len(others)))
        self._images = images_for(self.model)
        self._refused_targets = self._lists.refused_targets()

        firsts = [*first_of_each(self._kinds).values(), *first_of_each(self._tower_kinds).values()]
        skipped = {module for block in {*self._kinds, *others} - {*firsts} for module in block.modules()}
        self._running = [module for module in self.model.modules() if module not in skipped]
        self._known = self._find_known_modules(firsts)
        self._built = [
            (tensors, name, tensor)
            for module in self._running
            for tensors in (module._parameters, module._buffers)
            for name, tensor in tensors.items()
            if tensor is not None
        ]
        self._mode = HollowMode()  # it remembers the shapes of results from one trace to the next
        self._mode.reading_data = False

        # What the latest trace showed.
        self._has_own_attention = False
        self._logit_operations: set[str] = set()
        self._image_tokens = 0

    def _find_known_modules(self, blocks: Sequence[nn.Module]) -> dict[nn.Module, dict[str, Any]]:
        tiled = set(find_mlps(self.model))
        known = {module: part for module in self._running if (part := norm_part(module))}
        for block in blocks:
            for module in block.modules():
                if module is not block and (part := mlp_part(module, self._lists)):
                    known[module] = part | {"is_tiled": module in tiled}
        return known

    def structure(self) -> tuple[Structure, Setting, Trace]:
        """Lists the model's parts. That takes a trace, so it gives the one that a plan most often needs as well."""
        packages = kernel_packages(self.model)
        setting = Setting(kernels=tuple(packages))
        trace = self.trace(setting)
        lists = self._lists
        vocab, hidden = lists.embedding.weight.shape
        counted = {lists.embedding.weight, *([lists.head.weight] if lists.head else [])}
        kinds = {
            kind: self._kind(block, trace["blocks"].get(kind))
            for kind, block in first_of_each(self._kinds).items()
        }
        counted.update(weight for block in lists.blocks for weight in block.parameters())
        structure = Structure(
            traced_with=transformers.__version__,
            model_type=self.model.config.model_type,
            vocab=vocab,
            hidden=hidden,
            tied=lists.head is None or lists.head.weight is lists.embedding.weight,
            has_head=lists.head is not None,
            scaled_logits=_scales(self._logit_operations),
            logit_softcap="tanh" in self._logit_operations,
            kinds=kinds,
            order=list(self._kinds.values()),
            tower=lists.weights_in(lists.tower(), counted),
            others=lists.weights_in(list(self.model.modules()), counted),
            has_experts=any("Experts" in type(module).__name__ for module in self._running),
            has_own_attention=self._has_own_attention,
            supports_context_parallel=bool(getattr(self.model, "supports_context_parallel", False)),
            kernel_packages=packages,
            refused_targets=self._refused_targets,
            vision=self._vision(),
        )
        return structure, setting, trace

    def _kind(self, block: nn.Module, unit: Unit | None) -> Kind:
        parts = [step["part"] for step in (unit["forward"] if unit else ()) if step["step"] == "call"]
        return Kind(
            weights=self._lists.weights_in(list(block.modules()), set()),
            attentions=[part for part in parts if part["kind"] == "attention"],
            has_known_mlp=any(part.get("is_tiled") for part in parts),
        )

    def _vision(self) -> dict[str, Any] | None:
        """Tries the tower on one size. A text job does not need it, so its failure is not the model's."""
        if self._images is None or not self._tower_kinds:
            return None
        try:
            self._logs(Setting(of_tower=True), multiples=[1], length=0)
        except Exception:  # any model's code can fail in any way on made-up images
            return None
        patches = self._images.batch * self._images.length
        return self._images.vision | {"patches_per_token": max(patches // self._image_tokens, 1)}

    def trace(self, setting: Setting) -> Trace:
        length = _shortest_length(self.model.config)
        try:
            passes = self._logs(
                setting, _MULTIPLES, length, most_entries=None if setting.of_tower else _MOST_ENTRIES
            )
        except LongLogError:  # it loops over single tokens, and so has no chunks that a length must fill
            length = min(length, _LENGTH_OF_A_LOOP)
            passes = self._logs(setting, _MULTIPLES, length)
        first = passes[0]
        if any(logs.order != first.order for logs in passes):
            raise UnevenError
        outside = [condensed(logs) for logs in zip(*(each.outside for each in passes), strict=True)]
        before, *between, after = outside[: len(first.order) + 1]
        images = self._images if setting.of_tower else None
        return Trace(
            batch=images.batch if images else _BATCH,
            length=images.length if images else length,
            pools_batch=images.pools_batch if images else False,
            before=before,
            blocks={kind: condensed([logs.blocks[kind] for logs in passes]) for kind in first.blocks},
            order=first.order,
            between=[unit for unit in between if _does_something(unit)],
            after=after,
            own_loss=outside[-1] if len(outside) > len(first.order) + 1 else None,
            shared=[sum(logs.shared.values()) for logs in passes],
        )

    def _logs(
        self, setting: Setting, multiples: Sequence[int], length: int, most_entries: int | None = None
    ) -> list[Logs]:
        """`length` is the shortest of the text. `most_entries` limits each unit's forward at that length."""
        recorder = Recorder()
        parts = KnownParts(recorder, self._lists, self._known, setting)
        kinds = self._tower_kinds if setting.of_tower else self._kinds
        in_blocks = {module for block in kinds for module in block.modules()}
        passes = []
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._hollow_weights(setting))
            stack.enter_context(cuda_paths(padded=True))
            stack.enter_context(use_kernels_of(setting.kernels, self.model))
            stack.enter_context(patching.around("torch:Tensor.split")(_split_by_an_even_load))
            stack.enter_context(parts.installed())
            stack.enter_context(self._mode)
            stack.enter_context(recorder.running())
            # Cached copies of weights would count as held. Those that backward needs are saved anyway.
            stack.enter_context(torch.autocast("cpu", torch.bfloat16, setting.autocast, cache_enabled=False))
            outside = (module for module in self._running if module not in in_blocks)
            weights = list(
                {weight: None for module in outside for weight in module.parameters(recurse=False)}
            )
            for multiple in multiples:
                parts.length = length * multiple
                recorder.most_entries = most_entries if multiple == 1 else None
                units = UnitByUnit(recorder, parts, kinds, weights)
                with units.installed():
                    if setting.of_tower:
                        self._run_tower(recorder, units, multiple)
                    else:
                        self._run_language_model(recorder, units, parts.length)
                passes.append(units.logs)
        if not setting.of_tower:
            self._has_own_attention = parts.has_own_attention
        return passes

    @contextlib.contextmanager
    def _hollow_weights(self, setting: Setting) -> Iterator[None]:
        """Gives the modules that will run hollow weights of the setting's dtype, and then their meta ones back."""
        for tensors, name, meta in self._built:
            dtype = DTYPES[setting.weight_width] if meta.dtype == torch.bfloat16 else meta.dtype
            weight = hollow(meta.shape, dtype)
            is_trained = setting.trained and meta.requires_grad
            tensors[name] = nn.Parameter(weight, is_trained) if isinstance(meta, nn.Parameter) else weight
        try:
            yield
        finally:
            for tensors, name, meta in self._built:
                tensors[name] = meta

    def _run_language_model(self, recorder: Recorder, units: UnitByUnit, length: int) -> None:
        ids = torch.ones(_BATCH, length, dtype=torch.long)
        mask = torch.ones_like(ids)
        mask[-1, -1] = 0  # some layers blank the padding out, which takes a copy
        labels = {} if "Classification" in type(self.model).__name__ else {"labels": ids.clone()}

        def before_head(_: nn.Module, args: Any) -> Any:
            units.cut(args[0])
            return recorder.start(like=args[0])

        with contextlib.ExitStack() as stack:
            if self._lists.head is not None:
                stack.enter_context(self._lists.head.register_forward_pre_hook(before_head))
                stack.enter_context(_stopping_at_the_usual_loss(self.model))
            recorder.start()
            output = self.model(input_ids=ids, attention_mask=mask, **labels)
            self._logit_operations = set()
            units.cut(output.loss if labels else output.logits.sum())
            return
        self._logit_operations = recorder.log.forward.operations

    def _run_tower(self, recorder: Recorder, units: UnitByUnit, multiple: int) -> None:
        assert self._images is not None
        inputs = self._images.inputs(multiple)
        recorder.start()
        result = self.model.get_image_features(**inputs, return_dict=True)
        features = torch.cat([each.flatten(end_dim=-2) for each in tree_leaves(result.pooler_output)])
        del result
        self._image_tokens = len(features)
        units.cut(features)


class _UsualLossError(Exception):
    """Ends a pass where the model calls the loss that the estimator knows."""


@contextlib.contextmanager
def _stopping_at_the_usual_loss(model: Any) -> Iterator[None]:
    usual = model.loss_function

    def stop(*_: Any, **__: Any) -> None:
        raise _UsualLossError

    if getattr(usual, "__name__", "") in _USUAL_LOSSES:
        model.loss_function = stop
    try:
        with contextlib.suppress(_UsualLossError):
            yield
    finally:
        model.loss_function = usual


def _split_by_an_even_load(split: Any, rows: torch.Tensor, split_size: Any, dim: int = 0) -> Any:
    """Experts that are not fused split their rows by counts of tokens, each of which a trace reads as 1."""
    if isinstance(split_size, list) and set(split_size) == {1} and len(split_size) != rows.shape[dim]:
        return split_evenly(rows, len(split_size), dim)
    return split(rows, split_size, dim)


def _build(values: Mapping[str, Any], remote: RemoteCode | None, *, eager: bool) -> Any:
    if remote and values.get("auto_map"):
        config = transformers.AutoConfig.from_pretrained(
            remote["location"], revision=remote["revision"], trust_remote_code=True
        )
    else:
        config = config_from(copy.deepcopy(values))
    for part in (config, config.get_text_config()):
        part.use_cache = False
    return meta_model(config, torch.bfloat16, "eager" if eager else "sdpa", trust_remote_code=bool(remote))


def _shortest_length(config: Any) -> int:
    """Halved until the longest trace fits a table of learned positions, some of which start two rows in."""
    text = config.get_text_config()
    names = ("max_position_embeddings", "max_target_positions", "max_seq_len")
    limits = [limit for name in names if isinstance(limit := getattr(text, name, None), int) and limit > 0]
    length = _LENGTH
    while length > 1 and limits and length * max(_MULTIPLES) + 2 > min(limits):
        length //= 2
    return length


def _layer_types(model: Any) -> list[str]:
    return list(getattr(model.config.get_text_config(), "layer_types", None) or ())


def _tower_layer_types(model: Any, layers: int) -> list[str]:
    """Qwen2.5-VL's blocks are all built alike, and only its config says which see a whole image."""
    whole = getattr(getattr(model.config, "vision_config", None), "fullatt_block_indexes", None) or ()
    return ["whole" if layer in whole else "usual" for layer in range(layers)]


def _scales(operations: set[str]) -> bool:
    """Whether the logits are scaled, other than around a soft cap."""
    return "tanh" not in operations and not operations.isdisjoint({"mul", "div"})


def _does_something(unit: Unit) -> bool:
    return any(step["step"] in ("call", "make") or step.get("peaks") for step in unit["forward"])
