"""Code that only transformers 4 ran. `run` refuses that release, but many of the measured runs used it."""

from ckptlaunch.estimate.replay.losses import negative_log_likelihood
from ckptlaunch.estimate.replay.mlp import mlp
from ckptlaunch.estimate.replay.ops import Ops
from ckptlaunch.estimate.replay.tape import Tensor
from ckptlaunch.models.block_parts import Experts
from ckptlaunch.spec.widths import SINGLE


def looped_experts(ops: Ops, x: Tensor, shares: Tensor, experts: Experts) -> Tensor:
    """Runs each expert as an ordinary MLP, and adds it into one output."""
    rows = max(shares.numel // experts.total, 1)
    expert = experts.separate
    output = ops.new(x.numel, x.width)
    for _ in range(experts.total):
        selected = ops.gather(x, rows * experts.hidden)
        weighted = ops.mul(mlp(ops, selected, expert), ops.gather(shares, rows))
        weighted = ops.cast(weighted, x.width)
        output.node = ops.node((output, weighted), ops.fresh, saved=(weighted,))
    return output


def shifted_cross_entropy(ops: Ops, logits: Tensor) -> Tensor:
    """Drops each sequence's last logits, which takes a copy if there are several sequences."""
    workload = ops.workload
    if workload.loss != "shifted_without_upcast":
        logits = ops.cast(logits, SINGLE)
    shifted = ops.slice(logits, logits.numel - logits.numel // workload.length)
    if workload.batch > 1:
        shifted = ops.copy(shifted)
    return negative_log_likelihood(ops, shifted)
