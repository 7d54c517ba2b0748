"""A miniature autograd whose tensors have a size and no data.

As in torch, a tensor's memory is released when its last reference goes, a node holds what its backward
needs, and nodes run in the reverse of the order in which they were made.
"""

from collections.abc import Callable, Sequence


class Storage:
    __slots__ = ("size", "tape")

    def __init__(self, tape: "Tape", size: int) -> None:
        self.tape, self.size = tape, size
        tape.written += size
        tape.kernels += 1
        live = tape.live = tape.live + size
        if live > tape.peak:
            tape.peak = live
        if live + tape.gradients > tape.peak_with_gradients:
            tape.peak_with_gradients = live + tape.gradients

    def __del__(self) -> None:
        self.tape.live -= self.size


class Tensor:
    """`storage` is None for a weight, which the strategy counts. `node` is None without a gradient."""

    __slots__ = ("node", "numel", "storage", "width")

    def __init__(self, storage: Storage | None, numel: int, width: int, node: "Node | None" = None) -> None:
        self.storage, self.numel, self.width, self.node = storage, numel, width, node


# Given the gradient of a node's output, makes one for each input that needs it.
Backward = Callable[[Tensor, "Node"], list[Tensor]]


class Node:
    __slots__ = ("backward", "grad", "inputs", "saved")

    def __init__(self, inputs: "list[tuple[Node, int, int]]", backward: Backward) -> None:
        self.inputs, self.backward = inputs, backward
        self.saved: list[Storage | None] | None = []  # None: dropped by checkpointing
        self.grad: Tensor | None = None


class _RecomputedError(Exception):
    """Ends a recomputation at its last saved tensor, as non-reentrant checkpointing does."""


class Tape:
    def __init__(self, grad_enabled: bool = True) -> None:
        self.grad_enabled = grad_enabled
        self.live = self.peak = 0
        # Weight gradients leave `live` as they are finished: some strategies keep them and some do not.
        self.gradients = self.peak_with_gradients = 0
        self.written = self.kernels = 0
        self.until_forward_ends: list[Storage | None] = []
        self._nodes: list[Node] = []
        self._dropped: list[Node] | None = None
        self._refilling: list[Node] | None = None
        self._recompute: Callable[[], None] | None = None

    def new(self, numel: int, width: int, node: Node | None = None) -> Tensor:
        return Tensor(Storage(self, numel * width), numel, width, node)

    def leaf(self, backward: Backward) -> Node | None:
        return self._register(Node([], backward)) if self.grad_enabled else None

    def node(self, inputs: Sequence[Tensor], backward: Backward, saved: Sequence[Tensor] = ()) -> Node | None:
        edges = [(tensor.node, tensor.numel, tensor.width) for tensor in inputs if tensor.node]
        if not edges or not self.grad_enabled:
            return None
        node = self._register(Node(edges, backward))
        if saved:
            if self._dropped is not None:
                node.saved = None
                self._dropped.append(node)
            elif self._refilling is not None:
                self._refilling.pop().saved = [tensor.storage for tensor in saved]
                if not self._refilling:
                    raise _RecomputedError
            else:
                node.saved = [tensor.storage for tensor in saved]
        return node

    def _register(self, node: Node) -> Node:
        if self._refilling is None:
            self._nodes.append(node)
        return node

    def checkpoint(self, block: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Keeps the input alone, and runs the block again when backward first needs a saved tensor."""
        dropped = self._dropped = []
        output = block(x)
        self._dropped = None

        def recompute() -> None:
            self._refilling = dropped[::-1]
            try:
                block(x)
            except _RecomputedError:
                self.until_forward_ends.clear()
            self._refilling = None

        self._recompute = recompute
        return output

    def backward(self) -> None:
        """Runs from whichever nodes have been given a gradient."""
        while self._nodes:
            node = self._nodes.pop()
            if node.grad is not None:
                if node.saved is None and self._recompute:
                    self._recompute()
                self._run(node)
            node.saved = []
        self._recompute = None

    def _run(self, node: Node) -> None:
        assert node.grad is not None
        grads = node.backward(node.grad, node)
        for index, (_, numel, width) in enumerate(node.inputs):
            if grads[index].numel != numel:  # the input was broadcast, so its gradient is summed
                grads[index] = self.new(numel, grads[index].width)
            if grads[index].width != width:
                grads[index] = self.new(numel, width)
        node.grad, node.saved = None, []
        for target, numel, width in node.inputs:
            if target.grad is None:
                target.grad = grads.pop(0)
            else:  # added in place where either is free to be overwritten
                del grads[0]
                target.grad = None
                target.grad = self.new(numel, width)
