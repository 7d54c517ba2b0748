"""The accelerate command of a run, and its environment."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from ckptlaunch.common.errors import InputError
from ckptlaunch.common.secrets.shell_references import shell_words
from ckptlaunch.hardware.detect import cores
from ckptlaunch.job.withholding import references_in
from ckptlaunch.launch.interfaces import interface_for_gloo
from ckptlaunch.launch.nodes import Node, is_loopback
from ckptlaunch.libraries.variables import ALLOCATOR_VARIABLES
from ckptlaunch.render.environment import GLOO_ON_LOOPBACK, Variable, assumed_variables
from ckptlaunch.spec import Spec


def launch_arguments(
    spec: Spec, folder: Path, node: Node, script_words: Sequence[str], ignore_fit: bool
) -> list[str]:
    """What follows `accelerate launch`. The ranks start in `ckptlaunch.runtime`, which applies the plan."""
    words = ["--config_file", str(folder / "accelerate.yaml")]
    if spec.launches_deepspeed:
        words += ["--deepspeed_config_file", str(folder / "deepspeed.json")]
    if node.total > 1:
        words += ["--machine_rank", str(node.rank)]
        words += ["--main_process_ip", node.address, "--main_process_port", str(node.port)]
    words += ["-m", "ckptlaunch.runtime", str(folder)]
    if ignore_fit:
        words.append("--ignore-fit")
    return [*words, *script_words]


def agent_command(folder: Path, arguments: Sequence[str]) -> list[str]:
    return [sys.executable, "-m", "ckptlaunch.launch.agent", str(folder), *arguments]


def launch_variables(spec: Spec, node: Node) -> dict[str, Variable]:
    """The variables to add to this process's environment. Our defaults never replace the user's own."""
    own = {**os.environ, **spec.overrides.env}
    ours = assumed_variables(spec) | _for_this_node(spec, node)
    old_name, new_name = ALLOCATOR_VARIABLES
    if new_name in own and old_name in ours:
        ours[old_name] = Variable(own[new_name], f"your {new_name}, under the name that older torch reads")
    variables = {name: variable for name, variable in ours.items() if name not in own}
    variables |= {name: Variable(value, "the job's env") for name, value in spec.overrides.variables.items()}
    return variables | _device_selection(spec, own)


def _device_selection(spec: Spec, own: dict[str, str]) -> dict[str, Variable]:
    """Hides the GPUs that the ranks must not see, even if the user has named them."""
    names = ["CUDA_VISIBLE_DEVICES"]
    if own.keys() & {"HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"}:
        names.append("HIP_VISIBLE_DEVICES")  # with either of those set, ROCm's torch ignores CUDA's
    if spec.machine.on_cpu:
        return {name: Variable("", "the ranks run on the CPU") for name in names}
    if spec.layout.strategy.one_process:
        why = "a process that sees several GPUs turns on nn.DataParallel"
        return {name: Variable(own.get(name, "0").partition(",")[0], why) for name in names}
    return {}


def _for_this_node(spec: Spec, node: Node) -> dict[str, Variable]:
    machine = spec.machine
    variables = {"PYTHONUNBUFFERED": Variable("1", "output shows as it is written")}
    may_quantise_on_host = spec.training.is_quantised and spec.layout.strategy.shards_weights
    if machine.on_cpu or spec.layout.offload.moves_state or may_quantise_on_host:
        threads = max(cores() // machine.gpus_per_node, 1)
        why = "each rank's share of the cores; accelerate would give it one"
        variables["OMP_NUM_THREADS"] = Variable(str(threads), why)
        variables["OMP_WAIT_POLICY"] = Variable(
            "PASSIVE", "threads that spin while they wait are slow on a busy machine"
        )
    if not machine.on_cpu:
        why = "CUDA numbers the cards as nvidia-smi does, so the ranks use the cards that were checked"
        variables["CUDA_DEVICE_ORDER"] = Variable("PCI_BUS_ID", why)
    return variables | _for_gloo(node) if spec.uses_gloo else variables


def _for_gloo(node: Node) -> dict[str, Variable]:
    if is_loopback(node.address):
        return GLOO_ON_LOOPBACK
    interface = interface_for_gloo(node)
    why = "this machine's name has no address at which the other nodes can reach it"
    return {"GLOO_SOCKET_IFNAME": Variable(interface, why)} if interface else {}


def typed_command(arguments: Sequence[str]) -> list[str]:
    return ["accelerate", "launch", *arguments]


def command_line(variables: Mapping[str, str], arguments: Sequence[str]) -> str:
    """The launch as it would be typed, without its secrets."""
    return " ".join(shell_words(typed_command(arguments), variables))


def refuse_missing_variables(spec: Spec) -> None:
    """A stored job has the names of its secrets, and not their values."""
    given = {**os.environ, **spec.overrides.variables}
    public = spec.overrides.public
    if missing := [name for name in public.required_env if not given.get(name)]:
        is_optional = set(missing).isdisjoint(references_in(public.deepspeed))
        raise InputError(
            f"The job needs {', '.join(missing)}, and secrets are not kept in its files. "
            f"Run `export {' '.join(f'{name}=...' for name in missing)}` first"
            + (", or pass --required-env none to go without." if is_optional else ".")
        )
