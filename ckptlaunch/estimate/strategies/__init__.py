"""One file for each family of strategies, with its `footprint` and its `traffic`."""

from functools import lru_cache

from ckptlaunch.estimate.recipe import Recipe
from ckptlaunch.estimate.strategies import fsdp, replicated, zero
from ckptlaunch.estimate.strategies.footprint import Footprint, Setup, Traffic
from ckptlaunch.estimate.weights import weights_of
from ckptlaunch.job.strategies import Backend, strategy_named
from ckptlaunch.libraries.optimizers import find_optimizer
from ckptlaunch.libraries.zero_settings import zero_settings
from ckptlaunch.spec import Spec
from ckptlaunch.spec.widths import WIDTHS

_FOOTPRINTS = {None: replicated.footprint, Backend.FSDP: fsdp.footprint, Backend.DEEPSPEED: zero.footprint}
_TRAFFIC = {None: replicated.traffic, Backend.FSDP: fsdp.traffic, Backend.DEEPSPEED: zero.traffic}


def setup_for(spec: Spec, recipe: Recipe) -> Setup:
    training, layout, widths = spec.training, spec.layout, recipe.widths
    deepspeed = spec.overrides.deepspeed if layout.strategy.uses_deepspeed else None
    reduce_dtype = layout.reduce_dtype if deepspeed is None else deepspeed.get("communication_data_type")
    reduce_width = next((width for name, width in WIDTHS.items() if name == reduce_dtype), None)
    return Setup(
        recipe=recipe,
        strategy=layout.strategy.name,
        ranks=spec.mesh.ranks,
        shards=spec.mesh.ranks_per_copy,
        local_ranks=spec.machine.gpus_per_node,
        optimizer=find_optimizer(training.optimizer),
        passes=min(spec.grad_accum, 3),
        loaded_width=WIDTHS[layout.dtype],
        offload_optimizer=layout.optimizer_on_host,
        offload_params=layout.weights_on_host,
        sync_each_batch=layout.sync_each_batch,
        bucket_view=layout.ddp_bucket_view,
        reduce_width=reduce_width or (widths.weights if recipe.full else widths.adapters),
        fsdp_version=layout.fsdp_version,
        splits_root=training.has("fsdp2_splits_root"),
        loads_on_one_rank=training.has("other_ranks_load_on_meta"),
        loads_on_host=False,
        zero=None if deepspeed is None else zero_settings(deepspeed, recipe.shape.hidden),
    )


@lru_cache(maxsize=256)
def footprint_of(setup: Setup) -> Footprint:
    return _FOOTPRINTS[strategy_named(setup.strategy).backend](setup, weights_of(setup.recipe))


@lru_cache(maxsize=256)
def traffic_of(setup: Setup, passes: int) -> Traffic:
    return _TRAFFIC[strategy_named(setup.strategy).backend](setup, weights_of(setup.recipe), passes)
