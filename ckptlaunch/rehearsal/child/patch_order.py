"""Install a rehearsal's patches, in the one order that works.

A later patch goes around an earlier one, so a call from the script meets them from the last to the first:

    the script → the plan → no saves → the session → the devices → the library

The plan is outermost, so that it sees the script's own values and says what it would in a real run. The rest then
turn what the plan has chosen into something that runs without weights. These names are patched more than once:

- `TrainingArguments.__post_init__`: the plan sets its values, and reports a script's own `fsdp` or `deepspeed`.
  `no_saves` then switches reporting off, and the session clears what is left of the script's distribution.
- `Accelerator.__init__`: the plan settles the precision, and `no_saves` drops the trackers. Once the library has
  run, the devices set up fp16 for that precision.
- `from_pretrained`: the plan chooses the dtype and the quantisation, which the session then builds and records.
- `Accelerator.prepare`: the plan checkpoints the model, and the session reads it as the plan has left it.
"""

from pathlib import Path

from ckptlaunch.rehearsal.child.devices import become_rank_zero
from ckptlaunch.rehearsal.child.no_saves import save_nothing
from ckptlaunch.rehearsal.child.session import Session
from ckptlaunch.runtime.__main__ import apply_plan
from ckptlaunch.runtime.rank import Rank
from ckptlaunch.runtime.recorder import Recorder
from ckptlaunch.weightless.hollow import guard_direct_access


def install_patches(session: Session, rank: Rank | None, scratch: Path) -> None:
    """`rank` is None where the script runs with no plan."""
    become_rank_zero(session.spec.machine)
    session.install()
    save_nothing(session.saving)
    if rank is not None:
        apply_plan(rank, Recorder(scratch, 0))
    guard_direct_access()
