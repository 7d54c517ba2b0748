"""The environment variables that a plan assumes."""

from typing import NamedTuple

from ckptlaunch.spec import Spec


class Variable(NamedTuple):
    value: str
    reason: str


GLOO_ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": Variable("lo", "ranks on one machine talk over loopback")}


def assumed_variables(spec: Spec) -> dict[str, Variable]:
    """The variables by name. They are defaults: the user's own environment and the job's `env` win."""
    machine = spec.machine
    variables = {}
    if not machine.on_cpu:
        why = "keeps the allocator's slack within the margin"
        variables["PYTORCH_CUDA_ALLOC_CONF"] = Variable("expandable_segments:True", why)
    if machine.gpus > 1 and not machine.gpu.peer_to_peer:
        why = f"a {machine.gpu.name} has no working peer-to-peer, and NCCL would hang"
        variables["NCCL_P2P_DISABLE"] = Variable("1", why)
    if machine.on_cpu and machine.nodes == 1:
        variables |= GLOO_ON_LOOPBACK
    return {name: variable for name, variable in variables.items() if name not in spec.overrides.env}
