"""Load a model with the kernels that the plan names, and see that it got them."""

from typing import Any

from ckptlaunch.job.origin import Origin
from ckptlaunch.libraries.trainer_table import USE_KERNELS
from ckptlaunch.runtime.rank import Rank
from ckptlaunch.runtime.recorder import Recorder


def set_kernels(rank: Rank, kwargs: dict[str, Any], *, trained: bool) -> None:
    """Adjusts the arguments of a `from_pretrained`."""
    own = True if kwargs.get("kernel_config") else kwargs.get(USE_KERNELS)
    kernels = rank.spec.training.kernels
    # Hub kernels would replace Liger's layers again, and a machine that lacks them leaves no choice.
    script_has_a_say = kernels != "liger" and rank.origins["kernels"] is not Origin.MACHINE
    if own is not None and script_has_a_say:
        if not trained:
            return
        kernels = rank.settle("kernels", "hub" if own else "none", explicit=True)
    if kernels != "hub":
        kwargs[USE_KERNELS] = False
    elif trained and rank.asked_for("kernels"):
        kwargs[USE_KERNELS] = True


def confirm_kernels(rank: Rank, recorder: Recorder) -> None:
    """transformers says nothing when it leaves a layer plain, and a plain layer needs more memory."""
    if rank.is_launched and rank.spec.training.kernels == "hub" and recorder.facts.get("kernels") == "none":
        were_counted = rank.spec.relies_on_hub_kernels
        rank.note("kernels", "none")
        if were_counted:
            rank.confirm_fit()
