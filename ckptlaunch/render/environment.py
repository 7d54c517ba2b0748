"""The environment variables that a plan assumes."""

from typing import NamedTuple

from ckptlaunch.libraries.variables import HUB_KERNELS, KEEP_PLAIN_LAYERS
from ckptlaunch.spec import Spec


class Variable(NamedTuple):
    value: str
    reason: str


_SMALLEST_GIVEN_BACK = 128 * 1024  # glibc's own first threshold, which it would raise to 32 MiB
GLOO_ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": Variable("lo", "ranks on one machine talk over loopback")}
_HUB_KERNELS_ON = {HUB_KERNELS: Variable("1", "the plan's kernels come from the hub; 0 goes without them")}


def hub_kernels_off(spec: Spec) -> dict[str, Variable]:
    if spec.training.uses_flash_attention:
        return {KEEP_PLAIN_LAYERS: Variable("1", "only flash attention may come from the hub")}
    return {HUB_KERNELS: Variable("0", "the plan has no hub kernels")}


def assumed_variables(spec: Spec) -> dict[str, Variable]:
    """The variables by name. They are defaults: the user's own environment and the job's `env` win."""
    machine = spec.machine
    variables = {}
    if machine.on_cpu:
        why = "malloc gives a freed tensor back, which keeps its slack within the margin"
        variables["MALLOC_MMAP_THRESHOLD_"] = Variable(str(_SMALLEST_GIVEN_BACK), why)
    elif spec.training.colocates_vllm and spec.layout.vllm_sleep:
        why = "vLLM's sleep mode uses a memory pool, which expandable segments do not allow"
        variables["PYTORCH_CUDA_ALLOC_CONF"] = Variable("expandable_segments:False", why)
    else:
        why = "keeps the allocator's slack within the margin"
        variables["PYTORCH_CUDA_ALLOC_CONF"] = Variable("expandable_segments:True", why)
    if not machine.on_cpu and spec.training.has("hub_kernels_by_default"):
        variables |= _HUB_KERNELS_ON if spec.training.kernels == "hub" else hub_kernels_off(spec)
    if machine.gpus > 1 and not machine.gpu.peer_to_peer:
        why = f"a {machine.gpu.name} has no working peer-to-peer, and NCCL would hang"
        variables["NCCL_P2P_DISABLE"] = Variable("1", why)
    if spec.uses_gloo and machine.nodes == 1:
        variables |= GLOO_ON_LOOPBACK
    return {name: variable for name, variable in variables.items() if name not in spec.overrides.env}
