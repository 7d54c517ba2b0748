"""Before step 1, hold the real device, strategy, precision and global batch against the plan.

A rehearsal leaves this out, as its devices and its other ranks are stand-ins.
"""

from typing import Any

from ckptlaunch.common import patching
from ckptlaunch.job.strategies import Strategy
from ckptlaunch.runtime import observe
from ckptlaunch.runtime.rank import BAD_INPUT, Rank
from ckptlaunch.runtime.recorder import Recorder


def install(rank: Rank, recorder: Recorder) -> None:
    has_updated = False

    @patching.around("accelerate:Accelerator.__init__")
    def check_processes(init: Any, accelerator: Any, *args: Any, **kwargs: Any) -> None:
        has_deepspeed_plugin = kwargs.get("deepspeed_plugin") or kwargs.get("deepspeed_plugins")
        if has_deepspeed_plugin and not rank.spec.layout.strategy.uses_deepspeed:
            _refuse_strategy(rank, "its Accelerator is given a DeepSpeed plugin")
        init(accelerator, *args, **kwargs)
        recorder.write(device=accelerator.device.type)
        _check_processes(rank, accelerator)
        _check_context(rank, accelerator)

    @patching.around("accelerate:Accelerator.prepare")
    def check_wrappers(prepare: Any, accelerator: Any, *objects: Any, **kwargs: Any) -> Any:
        before = recorder.model
        prepared = prepare(accelerator, *objects, **kwargs)
        if recorder.model is not None and recorder.model is not before:
            real = observe.strategy_in_force(accelerator, recorder.model)
            if not _is_as_planned(rank, real):
                _refuse_strategy(rank, f"the model is really trained under {real.name}")
        return prepared

    @patching.around(
        "accelerate.optimizer:AcceleratedOptimizer.step",
        "accelerate.utils.deepspeed:DeepSpeedOptimizerWrapper.step",
    )
    def check_first_update(step: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal has_updated
        if optimizer.gradient_state.sync_gradients and not has_updated:
            if rank.trainer is None and recorder.micro_batch is not None:
                _check_batch_of_loop(rank, recorder, optimizer.gradient_state)
            has_updated = rank.has_trained = True
        return step(optimizer, *args, **kwargs)


def _check_processes(rank: Rank, accelerator: Any) -> None:
    machine = rank.spec.machine
    if accelerator.device.type == "cpu" and not machine.on_cpu:
        rank.stop(
            f"the plan is for {machine.gpu.name}, but this rank came up on the CPU. Remove use_cpu or cpu=True "
            "from the script and check that torch sees the GPU, or pass --gpu-type cpu.",
            BAD_INPUT,
        )
    if accelerator.num_processes != machine.gpus:
        rank.stop(
            f"the plan is for {machine.gpus} ranks that train together, but accelerate counts "
            f"{accelerator.num_processes}. Remove the script's changes to the launcher's variables, or change --gpus.",
            BAD_INPUT,
        )


def _check_context(rank: Rank, accelerator: Any) -> None:
    planned, real = rank.spec.mesh.context, observe.context_ranks(accelerator)
    if real != planned:
        rank.confirm("context_parallel", real)
        rank.stop_for_new_plan(
            f"the script differs from the plan: context_parallel is {real}, not {planned}."
        )


def _is_as_planned(rank: Rank, real: Strategy) -> bool:
    planned, machine = rank.spec.layout.strategy, rank.spec.machine
    if machine.gpus == 1:  # the libraries then leave out the wrappers that would do nothing
        return real.backend is planned.backend
    if planned.shards_within_node and machine.nodes == 1:
        return real.backend is planned.backend and real.shards_weights
    if rank.spec.overrides.fsdp2_replicas:
        return real.backend is planned.backend
    return real is planned


def _refuse_strategy(rank: Rank, why: str) -> None:
    rank.stop(
        f"the plan's strategy is {rank.spec.layout.strategy.name}, but {why}. Remove the script's own plugin or "
        "wrapper, or name its strategy with --strategy.",
        BAD_INPUT,
    )


def _check_batch_of_loop(rank: Rank, recorder: Recorder, gradient_state: Any) -> None:
    """Only a whole step shows the batch of a loop that accumulates by hand."""
    declared = gradient_state.num_steps
    passes = declared if declared > 1 else max(recorder.backward_passes, 1)
    loader_batch = getattr(gradient_state.active_dataloader, "total_batch_size", None)
    ranks = rank.spec.mesh.data_parallel
    rows = recorder.micro_batch or 1
    recorder.facts["grad_accum"] = passes
    # A loop over pairs gives its model more rows than it has samples.
    if loader_batch is None or loader_batch * passes != rank.planned.training.global_batch:
        rank.refuse_if_demanded("global_batch", rows * passes * ranks)
    rank.note_split(rows, passes)
    rank.confirm_fit()
