"""torch's operations, by what each allocates and what it saves for backward on CUDA."""

from collections.abc import Sequence

from ckptlaunch.estimate.replay.tape import Backward, Node, Tape, Tensor, hold
from ckptlaunch.estimate.workload import Workload
from ckptlaunch.spec.widths import HALF, SINGLE

BOOL = 1
INT64 = 8


def _pass_through(grad: Tensor, node: Node) -> list[Tensor]:
    return [grad] * len(node.inputs)


def _views(grad: Tensor, node: Node) -> list[Tensor]:
    return [Tensor(grad.storage, numel, grad.width) for _, numel, _ in node.inputs]


def _needed_by_backward(a: Tensor, b: Tensor) -> tuple[Tensor, ...]:
    """What a product saves: each operand's gradient is made from the other operand."""
    if a.node and b.node:
        return b, a
    if a.node:
        return (b,)
    return (a,) if b.node else ()


class Ops(Tape):
    """The tape of one unit under one workload. Without `training` there is no graph and no dropout."""

    def __init__(self, workload: Workload, *, training: bool) -> None:
        super().__init__(grad_enabled=training)
        self.training = training
        self.workload = workload
        self.recipe = workload.recipe
        self.widths = workload.recipe.widths
        self.autocast = self.widths.autocast
        self.flops = {HALF: 0, SINGLE: 0}  # of matrix products, by the width of their inputs
        self.attention_flops = {HALF: 0, SINGLE: 0}
        self.grouped_flops = {HALF: 0, SINGLE: 0}  # of the experts' grouped products
        self.weight_bytes_read = 0
        self.sent = 0  # bytes, round the ring of ranks that share a sequence

    def take_work_of(self, other: "Ops", *, times: int) -> None:
        """Counts the dense products and kernels of another tape as done here, so many times over."""
        for width, flops in other.flops.items():
            self.flops[width] += times * flops
        other.flops.update({HALF: 0, SINGLE: 0})
        self.written += times * other.written
        self.kernels += times * other.kernels
        other.written = other.kernels = 0

    def weight(self, numel: int, width: int, *, trained: bool) -> Tensor:
        return Tensor(None, numel, width, self.leaf(self._finish_gradient) if trained else None)

    def _finish_gradient(self, grad: Tensor, node: Node) -> list[Tensor]:
        self.gradients += grad.numel * grad.width
        return []

    def shared_table(self, width: int) -> Tensor:
        """A mask or rotary table. All blocks share it, so it is counted once, outside them."""
        return Tensor(None, 1, width)

    def fresh(self, grad: Tensor, node: Node) -> list[Tensor]:
        """The usual backward: a new gradient shaped like each input."""
        if len(node.inputs) == 1:  # the commonest call of a replay, and quicker without a comprehension
            _, numel, width = node.inputs[0]
            return [self.new(numel, width)]
        return [self.new(numel, width) for _, numel, width in node.inputs]

    def with_temporaries(self, size: int) -> Backward:
        """The usual backward, holding `size` bytes more while it runs."""

        def backward(grad: Tensor, node: Node) -> list[Tensor]:
            with hold(self.allocate(size)):
                return self.fresh(grad, node)

        return backward

    def scratch(self, size: int) -> int:
        """The bytes to count for memory that a kernel takes and returns inside one call."""
        return size if self.workload.kernel_scratch else 0

    def cast(self, x: Tensor, width: int) -> Tensor:
        if x.width == width:
            return x
        copy = x.converted or self.new(x.numel, width, self.node((x,), self.fresh))
        if self.workload.compiled and x.storage:
            x.converted = copy
        return copy

    def autocast_down(self, x: Tensor) -> Tensor:
        """Autocast's 16-bit copy of a matrix product's input. That of a trainable weight is cached."""
        if not self.autocast or x.width == HALF:
            return x
        copy = self.cast(x, HALF)
        if x.storage is None and x.node is not None:
            self.until_forward_ends.append(copy.storage)
        return copy

    def autocast_up(self, x: Tensor) -> Tensor:
        """Autocast's fp32 copy for norms, powers and losses."""
        return self.cast(x, SINGLE) if self.autocast else x

    def copy(self, x: Tensor, numel: int | None = None) -> Tensor:
        """A clone or a sum with a constant; with `numel`, a broadcast made contiguous."""
        return self.new(numel or x.numel, x.width, self.node((x,), _pass_through))

    def scale(self, x: Tensor) -> Tensor:
        """An elementwise operation that saves nothing, such as a product with a constant."""
        return self.new(x.numel, x.width, self.node((x,), self.fresh))

    def gather(self, x: Tensor, numel: int) -> Tensor:
        """A copy of `numel` chosen elements, as an embedding makes. It saves nothing of its input."""
        return self.new(numel or x.numel, x.width, self.node((x,), self.fresh))

    mean = gather  # a reduction to `numel` elements allocates and saves the same

    def saving_input(self, x: Tensor, temporary_bytes: int = 0) -> Tensor:
        """An elementwise operation whose backward reads its input, such as SiLU."""
        backward = self.with_temporaries(temporary_bytes) if temporary_bytes else self.fresh
        return self.new(x.numel, x.width, self.node((x,), backward, saved=(x,)))

    def saving_output(self, x: Tensor, width: int | None = None, temporary_bytes: int = 0) -> Tensor:
        """An elementwise operation whose backward reads its output, such as tanh."""
        backward = self.with_temporaries(temporary_bytes) if temporary_bytes else self.fresh
        output = self.new(x.numel, width or x.width)
        output.node = self.node((x,), backward, saved=(output,))
        return output

    def power(self, x: Tensor) -> Tensor:
        width = SINGLE if self.autocast else x.width
        temporaries = 2 * x.numel * width  # backward makes grad * (n * x ** (n - 1))
        return self.saving_input(self.autocast_up(x), temporaries)

    def softmax(self, x: Tensor, *, fp32: bool) -> Tensor:
        """A softmax, whose backward kernel first makes grad * output."""
        if not fp32 and not self.autocast:
            return self.saving_output(x, temporary_bytes=self.scratch(x.numel * x.width))
        if not self.widths.fp16:  # the kernel widens fp16 itself, and bf16 needs a copy first
            x = self.cast(x, SINGLE)
        return self.saving_output(x, SINGLE, temporary_bytes=self.scratch(x.numel * SINGLE))

    def dropout(self, x: Tensor, *, active: bool) -> Tensor:
        if not active or not self.training:
            return x
        output = self.new(x.numel, x.width)
        mask = self.new(x.numel, BOOL)
        output.node = self.node((x,), self.fresh, saved=(mask,))
        return output

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return self.new(max(a.numel, b.numel), max(a.width, b.width), self.node((a, b), _pass_through))

    def mul(self, a: Tensor, b: Tensor) -> Tensor:
        node = self.node((a, b), self._products, saved=_needed_by_backward(a, b))
        return self.new(max(a.numel, b.numel), max(a.width, b.width), node)

    def _products(self, grad: Tensor, node: Node) -> list[Tensor]:
        return [self.new(grad.numel, grad.width) for _ in node.inputs]

    def fused(self, inputs: Sequence[Tensor], width: int, *, saved: Sequence[Tensor] = ()) -> Tensor:
        """Several elementwise operations as one kernel, whose backward works from `saved` alone."""
        return self.new(inputs[0].numel, width, self.node(inputs, self.fresh, saved=saved))

    def in_place(self, x: Tensor) -> Tensor:
        """A kernel that overwrites its input, and in backward that input's gradient."""

        def overwrite(tensor: Tensor) -> None:
            self.written += tensor.numel * tensor.width
            self.kernels += 1

        def backward(grad: Tensor, node: Node) -> list[Tensor]:
            overwrite(grad)
            return [grad]

        overwrite(x)
        return Tensor(x.storage, x.numel, x.width, self.node((x,), backward))

    def matmul(
        self, a: Tensor, b: Tensor, numel: int, *, inner: int, saves_both: bool = False, grouped: bool = False
    ) -> Tensor:
        """A matrix product with `numel` outputs, each a sum of `inner` products."""
        flops = 2 * numel * inner
        width = a.width
        counted = self.grouped_flops if grouped else self.flops
        stack_bytes = b.numel * b.width if grouped else 0

        def backward(grad: Tensor, node: Node) -> list[Tensor]:
            counted[width] += flops * len(node.inputs)
            self.weight_bytes_read += stack_bytes
            return self.fresh(grad, node)

        node = self.node((a, b), backward, saved=(a, b) if saves_both else _needed_by_backward(a, b))
        counted[width] += flops
        self.weight_bytes_read += stack_bytes
        return self.new(numel, width, node)

    def slice(self, x: Tensor, numel: int) -> Tensor:
        """A view, whose backward fills a zero tensor of the whole size."""
        return x if numel == x.numel else Tensor(x.storage, numel, x.width, self.node((x,), self.fresh))

    def split(self, x: Tensor, *sizes: int) -> list[Tensor]:
        """Views, whose gradients wait for each other and are then joined."""
        waiting: list[Tensor] = []

        def join(grad: Tensor, node: Node) -> list[Tensor]:
            joined = self.fresh(grad, node)
            waiting.clear()
            return joined

        hub = self.node((x,), join)

        def wait(grad: Tensor, node: Node) -> list[Tensor]:
            assert hub is not None
            waiting.append(grad)
            hub.grad = grad
            return []

        return [Tensor(x.storage, size, x.width, self.leaf(wait) if hub else None) for size in sizes]

    def cat(self, *parts: Tensor) -> Tensor:
        numel = sum(part.numel for part in parts)
        width = max(part.width for part in parts)
        return self.new(numel, width, self.node(parts, _views))
