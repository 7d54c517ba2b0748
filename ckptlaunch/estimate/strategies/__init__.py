"""One file for each family of strategies, with its `footprint` and its `traffic`."""

from functools import lru_cache

from ckptlaunch.estimate.recipe import WIDTHS, Recipe, family_of, offloads_state
from ckptlaunch.estimate.strategies import fsdp, replicated, zero
from ckptlaunch.estimate.strategies.footprint import Footprint, Setup, Traffic
from ckptlaunch.estimate.weights import weights_of
from ckptlaunch.job import Job
from ckptlaunch.libraries.optimizers import find_optimizer
from ckptlaunch.libraries.versions import has
from ckptlaunch.libraries.zero_settings import zero_settings

_FOOTPRINTS = {None: replicated.footprint, "fsdp": fsdp.footprint, "deepspeed": zero.footprint}
_TRAFFIC = {None: replicated.traffic, "fsdp": fsdp.traffic, "deepspeed": zero.traffic}


def setup_for(job: Job, recipe: Recipe, loads_on_host: bool = False) -> Setup:
    family, widths, local_ranks = family_of(job.strategy), recipe.widths, job.gpus // job.nodes
    reduce_dtype = job.deepspeed.get("communication_data_type") if family == "deepspeed" else job.reduce_dtype
    # FSDP's one switch moves weights, gradients and the optimizer together.
    offload_all = family == "fsdp" and offloads_state(job)
    return Setup(
        recipe=recipe,
        strategy=job.strategy,
        ranks=job.gpus,
        shards=1 if family is None else local_ranks if job.strategy == "fsdp-hybrid" else job.gpus,
        local_ranks=local_ranks,
        optimizer=find_optimizer(job.optimizer),
        passes=min(job.grad_accum, 3),
        loaded_width=WIDTHS[job.dtype],
        offload_optimizer=offload_all or (family == "deepspeed" and "optimizer" in job.offload),
        offload_params=offload_all or (job.strategy == "zero3" and "params" in job.offload),
        sync_each_batch=job.sync_each_batch,
        bucket_view=job.ddp_bucket_view,
        reduce_width=WIDTHS.get(str(reduce_dtype), widths.weights if recipe.full else widths.adapters),
        fsdp_version=job.fsdp_version,
        splits_root=has("fsdp2_splits_root", job.versions),
        loads_on_one_rank=has("other_ranks_load_on_meta", job.versions),
        loads_on_host=loads_on_host,
        zero=zero_settings(job, recipe.shape.hidden) if family == "deepspeed" else None,
    )


@lru_cache(maxsize=256)
def footprint_of(setup: Setup) -> Footprint:
    return _FOOTPRINTS[family_of(setup.strategy)](setup, weights_of(setup.recipe))


@lru_cache(maxsize=256)
def traffic_of(setup: Setup, passes: int) -> Traffic:
    return _TRAFFIC[family_of(setup.strategy)](setup, weights_of(setup.recipe), passes)
