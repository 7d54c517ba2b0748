"""The command that starts vLLM's server, and the cards that it and the trainer each get."""

import os
from typing import NamedTuple

from ckptlaunch.estimate import vllm
from ckptlaunch.models.resolve import loadable_name
from ckptlaunch.models.shape import ModelShape
from ckptlaunch.spec import Spec

_VISIBLE = "CUDA_VISIBLE_DEVICES"


class Commands(NamedTuple):
    server: list[str]
    before_training: list[str]  # the words that go in front of the trainer's command


def server_commands(spec: Spec, shape: ModelShape) -> Commands | None:
    """None for a job that has no server."""
    training, layout = spec.training, spec.layout
    if not training.generates or training.vllm != "server":
        return None
    server = ["trl", "vllm-serve", "--model", loadable_name(training.model or "") or "MODEL"]
    if training.revision != "main":
        server += ["--revision", training.revision]
    server += ["--tensor_parallel_size", str(layout.vllm_tensor_parallel)]
    server += ["--gpu_memory_utilization", str(layout.vllm_memory or vllm.LARGEST_SHARE)]
    server += ["--max_model_len", str(vllm.longest_sequence(spec, shape))]
    if not layout.vllm_gpus:
        return Commands(server, [])
    trainers, total = spec.machine.gpus, spec.machine.gpus + layout.vllm_gpus
    cards = {**os.environ, **spec.overrides.env}.get(_VISIBLE, "").split(",")
    if len(cards) < total:
        cards = list(map(str, range(total)))
    # Unless it is told otherwise, the server takes orders from anyone who can reach this machine.
    return Commands(
        server=[f"{_VISIBLE}={','.join(cards[trainers:total])}", *server, "--host", "127.0.0.1"],
        before_training=[f"{_VISIBLE}={','.join(cards[:trainers])}"],
    )
