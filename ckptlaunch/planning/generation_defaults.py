"""Fill in what a job leaves out about generation and its reference, and refuse what contradicts itself."""

import math
from typing import TYPE_CHECKING

from ckptlaunch.common.errors import InputError
from ckptlaunch.job.origin import Origin
from ckptlaunch.job.tasks import ReferencePass, Task, task_named
from ckptlaunch.libraries.task_arguments import COLOCATE_ARGUMENTS, USUAL_PROMPT, task_defaults
from ckptlaunch.planning.draft import Draft

if TYPE_CHECKING:
    from ckptlaunch.planning.script_layers import ScriptBatch


def generates(draft: Draft) -> bool:
    return task_named(draft["task"]).can_generate and draft["completion_len"] is not None


def fill_generation(draft: Draft) -> None:
    task = task_named(draft["task"])
    if draft["teacher"] and task.reference_pass is ReferencePass.IN_THE_LOSS:
        draft.default("reference", "computed")
    for key, value in task_defaults(task, draft["versions"]).items():
        draft.default(key, value)
    _refuse_impossible_reference(draft, task)
    if generates(draft):
        _fill_length(draft)
        if draft["vllm"] != "colocate":
            _drop_colocated_keys(draft)
        draft.default("gather_for_generation", True)
        draft.default("eval_batch", 0)  # it holds whole groups, so it cannot follow the micro-batch
        draft.default("padded", True)  # prompts are padded to each other, and so are completions


def _refuse_impossible_reference(draft: Draft, task: Task) -> None:
    allowed = {
        None: ("none",),
        ReferencePass.IN_THE_LOSS: ("computed", "precomputed"),
        ReferencePass.AFTER_GENERATION: ("none", "computed"),
    }[task.reference_pass]
    if draft["reference"] not in allowed:
        raise InputError(
            f"reference is {draft['reference']}, which task {task.name} does not allow. Use {' or '.join(allowed)}."
        )


def _drop_colocated_keys(draft: Draft) -> None:
    unused = ["vllm_sleep"] if draft["vllm"] == "server" else [*COLOCATE_ARGUMENTS, "vllm_gpus"]
    for key in (key for key in unused if draft[key] is not None):
        if draft.origins[key] is not Origin.STAND_IN and not draft.origins[key].is_ours:
            draft.notes.append(f"{key} does not apply, as vllm is {draft['vllm']}.")
        draft.set(key, None, Origin.DEFAULT)


def _fill_length(draft: Draft) -> None:
    """TRL cuts completions and not prompts, so the usual length of a sample says nothing here."""
    completion = draft["completion_len"]
    if draft.origins["seq_len"].is_assumed:
        draft.set("seq_len", USUAL_PROMPT + completion, Origin.DEFAULT)
        draft.notes.append(
            f"Prompts are taken to have at most {USUAL_PROMPT} tokens. If yours are longer, give --seq-len: "
            "the longest prompt plus the completion."
        )
    elif draft["seq_len"] <= completion:
        raise InputError(
            f"seq_len ({draft['seq_len']}) is the prompt and the completion together, and completion_len is "
            f"{completion}. Use --seq-len {completion + USUAL_PROMPT} or so, or a smaller --completion-len."
        )


def fill_generation_batch(draft: Draft, script_batch: "ScriptBatch | None") -> None:
    """States the generation batch as a number of completions, which no split of the batch then changes."""
    if not generates(draft):
        return
    ranks = draft["gpus"]
    if draft["steps_per_generation"] is not None:
        if draft["micro_batch"] is None:
            raise InputError(
                "steps_per_generation counts micro-batches, and micro_batch is open. Add --micro-batch, "
                "or give --generation-batch in its place."
            )
        completions = draft.values.pop("steps_per_generation") * draft["micro_batch"] * ranks
        origin = draft.origins.pop("steps_per_generation")
        if draft["generation_batch"] not in (None, completions):
            raise InputError(
                f"generation_batch is {draft['generation_batch']}, but steps_per_generation makes it "
                f"{completions}. Remove one of them."
            )
        draft.set("generation_batch", completions, origin)
    elif script_batch and script_batch.generated_per_rank:
        draft.default("generation_batch", script_batch.generated_per_rank * ranks, Origin.SCRIPT)

    multiple = ranks * (draft["micro_batch"] or 1)
    if draft["generation_batch"] and draft["generation_batch"] % multiple:
        raise InputError(
            f"generation_batch ({draft['generation_batch']}) must be a multiple of gpus ({ranks}) × micro_batch "
            f"({draft['micro_batch'] or 'any'}). Change one of them."
        )


def fit_assumed_groups(draft: Draft) -> None:
    """Where no script or recipe would apply TRL's default, the groups take a size that divides the batch."""
    usual = draft["num_generations"]
    is_only_described = draft.origins["task"].is_demand
    if not (is_only_described and generates(draft) and usual and draft.origins["num_generations"].is_assumed):
        return
    completions = draft["generation_batch"] or draft["global_batch"]
    size = math.gcd(usual, completions)
    if 1 < size < usual:
        draft.set("num_generations", size, Origin.DEFAULT)
        draft.notes.append(
            f"num_generations is taken to be {size}, as TRL's default of {usual} does not divide the "
            f"{completions} completions that are generated at once."
        )
