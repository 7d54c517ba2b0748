"""Where a sequence cannot be cut into tiles or shared between GPUs, or a checkpoint cannot be saved in parts."""

from ckptlaunch.estimate.workload import attention_used
from ckptlaunch.planning.rules.job_rule import Case, Problem, Problems, caveat, job_rule, rules_in

_WITHOUT_IT = "Set parallelism_config_cp_size to 1."
_WITHOUT_THE_FLAG = "Leave out --context-parallel."


@job_rule("error")
def context_parallel_attention(case: Case) -> Problems:
    """Context parallelism with another attention than SDPA, or a model with windowed, chunked or linear attention."""
    training, shape = case.spec.training, case.shape
    if case.spec.layout.context_parallel == 1 or training.is_own_loop:  # a loop brings its own ring
        return
    if shape and not shape.supports_context_parallel:
        yield Problem(
            f"context parallelism cannot split this {shape.model_type}, which has windowed or linear attention, or "
            "something else that spans the whole sequence",
            keys=("context_parallel",),
            fix=_WITHOUT_IT,
            flag_fix=_WITHOUT_THE_FLAG,
            is_refused=True,
        )
    elif training.attention != "sdpa":
        yield Problem(
            f"context parallelism needs SDPA, and attention is {training.attention}",
            keys=("attention", "context_parallel"),
            fix="Use sdpa.",
            flag_fix="Use --attention sdpa.",
            is_refused=True,
        )
    elif shape and attention_used(training, shape) != "sdpa":
        yield Problem(
            f"context parallelism needs SDPA, which transformers does not use for {shape.model_type}",
            keys=("context_parallel",),
            fix=_WITHOUT_IT,
            flag_fix=_WITHOUT_THE_FLAG,
            is_refused=True,
        )


@job_rule("error")
def context_parallel_task(case: Case) -> Problems:
    """Context parallelism with DPO, GRPO, a classifier or images. Only supervised training on text is exact."""
    training = case.spec.training
    if case.spec.layout.context_parallel == 1:
        return
    if not training.task.is_next_token_loss:
        what, key = f"context parallelism does not work with task {training.task.name}", "task"
    elif training.images:
        what, key = "context parallelism would cut the tokens of an image from its pixels", "images"
    else:
        return
    yield Problem(
        what, keys=("context_parallel", key), fix=_WITHOUT_IT, flag_fix=_WITHOUT_THE_FLAG, is_refused=True
    )


@caveat
def context_parallel_placement(case: Case) -> Problems:
    """Context parallelism outside FSDP2, or with copies of the model that have no ranks left to shard over."""
    spec, context = case.spec, case.spec.layout.context_parallel
    if context == 1:
        return
    if not spec.layout.uses_fsdp2:
        fix = "Use --strategy fsdp with --fsdp-version 2, or leave out --context-parallel."
        yield Problem("context parallelism needs FSDP2", flag_fix=fix, is_refused=True)
    elif spec.mesh.replicate > 1 and (spec.mesh.shard < 2 or spec.mesh.ranks != spec.machine.gpus):
        yield Problem(
            f"each copy of the model has {spec.machine.gpus // spec.mesh.replicate} GPUs, and accelerate "
            f"needs that to be two or more times context_parallel ({context})",
            flag_fix="Use --strategy fsdp, or a smaller --context-parallel.",
            is_refused=True,
        )


@caveat
def mlp_cannot_be_tiled(case: Case) -> Problems:
    """Tiles for a model whose MLPs are not known to treat each token by itself."""
    if case.spec.layout.mlp_tiles > 1 and case.shape and not case.shape.can_tile_mlp:
        yield Problem(
            f"{case.shape.model_type} has no dense MLP that is known to work in tiles",
            flag_fix="Leave out --mlp-tiles.",
            is_refused=True,
        )


@caveat
def sharded_checkpoint_needs_fsdp(case: Case) -> Problems:
    """Sharded checkpoints under a strategy that has no such choice."""
    layout = case.spec.layout
    if layout.checkpoint_format == "sharded" and not layout.uses_fsdp2:
        yield Problem(
            "sharded checkpoints need FSDP2",
            flag_fix="Use --strategy fsdp with --fsdp-version 2, or leave out --checkpoint-format.",
            is_refused=True,
        )


REFORMULATION_OBSTACLES = rules_in(globals())
