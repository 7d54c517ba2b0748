"""torch's operations, by what each allocates and what it saves for backward on CUDA."""

from ckptlaunch.estimate.replay.tape import Backward, Node, Storage, Tape, Tensor
from ckptlaunch.estimate.workload import Workload


def pass_through(grad: Tensor, node: Node) -> list[Tensor]:
    return [grad] * len(node.inputs)


def _views(grad: Tensor, node: Node) -> list[Tensor]:
    return [Tensor(grad.storage, numel, grad.width) for _, numel, _ in node.inputs]


class Ops(Tape):
    def __init__(self, workload: Workload, grad_enabled: bool = True) -> None:
        super().__init__(grad_enabled)
        self.workload, self.recipe, self.widths = workload, workload.recipe, workload.recipe.widths
        self.autocast = self.widths.autocast
        self.flops = {2: 0, 4: 0}  # of matrix products, by the width of their inputs
        self.attention_flops = {2: 0, 4: 0}
        self.held: list[Storage | None] = []  # outlives both checkpointing and this unit's backward

    def weight(self, numel: int, width: int, trained: bool) -> Tensor:
        return Tensor(None, numel, width, self.leaf(self._finish_gradient) if trained else None)

    def _finish_gradient(self, grad: Tensor, node: Node) -> list[Tensor]:
        self.gradients += grad.numel * grad.width
        return []

    def fresh(self, grad: Tensor, node: Node) -> list[Tensor]:
        """The usual backward: a new gradient shaped like each input."""
        return [self.new(numel, width) for _, numel, width in node.inputs]

    def with_temporaries(self, size: int) -> Backward:
        def backward(grad: Tensor, node: Node) -> list[Tensor]:
            _temporaries = Storage(self, size)
            return self.fresh(grad, node)

        return backward

    def scratch(self, size: int) -> int:
        """Memory that a kernel takes and returns inside one call."""
        return size if self.workload.kernel_scratch else 0

    def cast(self, x: Tensor, width: int) -> Tensor:
        return x if x.width == width else self.new(x.numel, width, self.node((x,), self.fresh))

    def lower(self, x: Tensor) -> Tensor:
        """Autocast's copy of a matrix product's input. That of a trainable weight is cached."""
        if not self.autocast or x.width == 2:
            return x
        copy = self.cast(x, 2)
        if x.storage is None and x.node is not None:
            self.until_forward_ends.append(copy.storage)
        return copy

    def raised(self, x: Tensor) -> Tensor:
        """Autocast's fp32 copy for norms and powers."""
        return self.cast(x, 4) if self.autocast else x

    def copy(self, x: Tensor, numel: int | None = None) -> Tensor:
        """A clone, or with `numel` a broadcast made contiguous."""
        return self.new(numel or x.numel, x.width, self.node((x,), pass_through))

    def scale(self, x: Tensor, numel: int | None = None) -> Tensor:
        """An operation that saves nothing: times a constant, negation, or with `numel` a mean or gather."""
        return self.new(numel or x.numel, x.width, self.node((x,), self.fresh))

    def saving_input(self, x: Tensor, temporaries: int = 0) -> Tensor:
        backward = self.with_temporaries(temporaries * x.numel * x.width) if temporaries else self.fresh
        return self.new(x.numel, x.width, self.node((x,), backward, (x,)))

    def saving_output(self, x: Tensor, width: int | None = None, temporary_bytes: int = 0) -> Tensor:
        output = self.new(x.numel, width or x.width)
        output.node = self.node(
            (x,), self.with_temporaries(temporary_bytes) if temporary_bytes else self.fresh, (output,)
        )
        return output

    def power(self, x: Tensor) -> Tensor:
        return self.saving_input(self.raised(x), temporaries=2)  # backward: grad * (n * x ** (n - 1))

    def softmax(self, x: Tensor, fp32: bool) -> Tensor:
        if not fp32 and not self.autocast:
            return self.saving_output(x, temporary_bytes=self.scratch(x.numel * x.width))
        if not self.widths.fp16:  # the kernel widens fp16 itself, and bf16 needs a copy first
            x = self.cast(x, 4)
        return self.saving_output(x, 4, self.scratch(x.numel * 4))  # backward first makes grad * output

    def dropout(self, x: Tensor, active: bool) -> Tensor:
        if not active or not self.is_training:
            return x
        output, mask = self.new(x.numel, x.width), self.new(x.numel, 1)
        output.node = self.node((x,), self.fresh, (mask,))
        return output

    is_training = True

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return self.new(max(a.numel, b.numel), max(a.width, b.width), self.node((a, b), pass_through))

    def mul(self, a: Tensor, b: Tensor) -> Tensor:
        saved = [other for operand, other in ((a, b), (b, a)) if operand.node]
        return self.new(
            max(a.numel, b.numel), max(a.width, b.width), self.node((a, b), self._products, saved)
        )

    def _products(self, grad: Tensor, node: Node) -> list[Tensor]:
        return [self.new(grad.numel, grad.width) for _ in node.inputs]

    def matmul(self, a: Tensor, b: Tensor, numel: int, inner: int, saves_both: bool = False) -> Tensor:
        """`numel` outputs, each a sum of `inner` products."""
        flops, width = 2 * numel * inner, a.width

        def backward(grad: Tensor, node: Node) -> list[Tensor]:
            self.flops[width] += flops * len(node.inputs)
            return self.fresh(grad, node)

        node = self.node(
            (a, b), backward, [other for operand, other in ((a, b), (b, a)) if operand.node or saves_both]
        )
        self.flops[width] += flops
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
        return self.new(
            sum(part.numel for part in parts), max(part.width for part in parts), self.node(parts, _views)
        )
