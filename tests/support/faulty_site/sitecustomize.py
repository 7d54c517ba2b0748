"""Plants the fault that PLANTED_FAULT names into the libraries, in the ranks that work in the folder FAULTY_CHECK."""

import os
import time
from pathlib import Path

MIB = 2**20


def before(owner, name, action):
    original = getattr(owner, name)

    def changed(*args, **kwargs):
        action(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, name, changed)


def gradients_are_not_shared():
    from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
    from torch.nn.parallel import DistributedDataParallel

    original = DistributedDataParallel.__init__

    def init(model, *args, **kwargs):
        original(model, *args, **kwargs)
        model.register_comm_hook(None, noop_hook)

    DistributedDataParallel.__init__ = init


def moments_are_not_resumed():
    import torch

    before(torch.optim.Optimizer, "load_state_dict", lambda _, saved: saved["state"].clear())


def checkpoint_is_ignored():
    from transformers import Trainer

    original = Trainer.train
    Trainer.train = lambda trainer, *_, **__: original(trainer)


def saved_adapter_is_empty():
    from transformers import Trainer

    def spoil(trainer, *_, **__):
        if trainer.state.global_step == trainer.args.max_steps:
            next(weight for name, weight in trainer.model.named_parameters() if "lora_B" in name).data.zero_()

    before(Trainer, "save_model", spoil)


def rank_crashes():
    from transformers import Trainer

    def crash(*_, **__):
        raise RuntimeError("a planted crash")

    before(Trainer, "training_step", crash)


def rank_hangs():
    Path(f"hanging-{os.getpid()}").touch()
    time.sleep(3600)


def state_is_not_offloaded():
    os.environ["FSDP_OFFLOAD_PARAMS"] = "false"


def second_card_sums_wrongly():
    import torch

    def spoil(tensor, *_, **__):
        if tensor.dtype == torch.int32 and os.environ["RANK"] == "1":
            tensor[-1] += 1

    before(torch.distributed, "all_reduce", spoil)


def memory_leaks():
    import torch

    leaked = []
    before(torch.Tensor, "backward", lambda *_: leaked.append(torch.empty(16 * MIB, device="cuda")))


def cards_have_known_figures():
    """No fault: a clock that only the measured operations move, and a context that grows with the first collective."""
    import torch

    now = 0.0

    def spend(seconds):
        nonlocal now
        now += seconds

    def free_and_total(real=torch.cuda.mem_get_info):
        free, total = real()
        return free - (2048 if torch.distributed.is_initialized() else 512) * MIB, total

    time.perf_counter = lambda: now
    torch.cuda.mem_get_info = free_and_total
    before(torch.nn.functional, "linear", lambda x, weight, *_: spend(2 * x.numel() * len(weight) / 0.002e12))
    before(torch.Tensor, "copy_", lambda tensor, *_, **__: spend(tensor.nbytes / 0.03e9))
    before(torch.distributed, "all_reduce", lambda tensor, *_: spend(tensor.nbytes / 0.04e9))


_is_a_rank = "ACCELERATE_MIXED_PRECISION" in os.environ or Path.cwd().name == "memory"
if _is_a_rank and Path.cwd().name == os.environ["FAULTY_CHECK"]:
    globals()[os.environ["PLANTED_FAULT"]]()
