"""Plan a request that may name a script: when to discover its job, and when to go on without an estimate."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from ckptlaunch.common.errors import CannotEstimateError, InputError
from ckptlaunch.job.origin import Origin
from ckptlaunch.job.schema import flag
from ckptlaunch.libraries.trainer_table import is_on
from ckptlaunch.planning.machine_defaults import ASSUMED_GPU
from ckptlaunch.planning.plan import Plan
from ckptlaunch.planning.planner import plan_request, plan_without_estimate
from ckptlaunch.planning.request import Request

if TYPE_CHECKING:
    from ckptlaunch.libraries.script import Script


class UndescribedError(InputError):
    """The script's mode or length is known neither from its arguments nor from running it."""


def needs_discovery(request: Request) -> bool:
    """Whether a run of the script would show something about its job that reading it does not."""
    doubts = request.doubts
    return bool(request.undescribed or (doubts and (doubts.until_run or doubts.until_traced)))


def plan_discovering(
    request: Request, say: Callable[[str], None], without_gpus: str = ASSUMED_GPU, *, will_run: bool = False
) -> Plan:
    """Plans a request. A script that cannot be read well enough is first run without weights.

    On a machine that cannot contain it, that happens only if the user `will_run` it anyway.
    """
    script = request.script
    if script is None or not script.shows_training or not needs_discovery(request):
        return plan_as_described(request, without_gpus)
    if request.stored_is_final or _has_unmodelled_vllm(script) or _starts_deepspeed(request):
        return plan_as_described(request, without_gpus)
    from ckptlaunch.rehearsal.discovery import NotDiscoveredError, discovered
    from ckptlaunch.rehearsal.limits import read_limits

    limits = read_limits(may_be_unprotected=will_run)
    try:
        request = discovered(request, script, without_gpus, limits, say, trace=True)
    except (NotDiscoveredError, CannotEstimateError) as error:
        say(f"the job was not discovered. {error}\n")
        return plan_as_described(request, without_gpus, also_tried=", or from running it")
    return plan_as_described(request, without_gpus)


def plan_as_described(request: Request, without_gpus: str, also_tried: str = "") -> Plan:
    """Plans a request as it stands. A script that cannot be estimated still gets a plan if its strategy is pinned."""
    if request.script is None:
        return plan_request(request, without_gpus=without_gpus)
    try:
        if _has_unmodelled_vllm(request.script):
            raise CannotEstimateError("This trainer shares the GPUs with vLLM in a way that is not modelled.")
        if missing := request.undescribed:
            message = (
                f"The script's {', '.join(missing)} cannot be read from its arguments{also_tried}. Give "
                f"{', '.join(map(flag, missing))}."
            )
            raise (CannotEstimateError if "model" in missing else UndescribedError)(message)
        return plan_request(request, without_gpus=without_gpus)
    except CannotEstimateError as error:
        if "strategy" not in request.values and request.values.get("uses_accelerate", True):
            raise InputError(f"{error} To launch with no estimate, pin --strategy.") from None
        if "mode" not in request.values:  # our usual default would add adapters to it
            request = request.with_values({"mode": "full"}, Origin.DEFAULT)
        return plan_without_estimate(request, str(error), without_gpus=without_gpus)


def _starts_deepspeed(request: Request) -> bool:
    """Whether the script may call DeepSpeed itself, which cannot run without weights."""
    own = request.script.own_parallelism if request.script else None
    return own is not None and any(strategy.uses_deepspeed for strategy in own.strategies)


def _has_unmodelled_vllm(script: "Script") -> bool:
    return is_on(script.settings, "use_vllm") and not script.generates
