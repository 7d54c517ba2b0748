"""A miniature autograd whose tensors have a size and no data.

As in torch, a tensor's memory is released when its last reference goes, a node holds what its backward
needs, and nodes run in the reverse of the order in which they were made.
"""

from collections.abc import Callable, Sequence


class Storage:
    """Bytes that count as live on their tape until the last reference to this object goes."""

    __slots__ = ("size", "tape")

    def __init__(self, tape: "Tape", size: int) -> None:
        self.tape = tape
        size = self.size = size * tape.copies
        tape.written += size
        tape.kernels += 1
        live = tape.live = tape.live + size
        if live > tape.peak:
            tape.peak = live
        if live + tape.gradients > tape.peak_with_gradients:
            tape.peak_with_gradients = live + tape.gradients

    def __del__(self) -> None:
        self.tape.live -= self.size


class hold:
    """Keeps tensors or storage alive until the `with` block ends, as a variable of the real code does."""

    __slots__ = ("held",)

    def __init__(self, *held: object) -> None:
        self.held = held

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        self.held = ()


class Tensor:
    """A view of some storage.

    `storage` is None for a weight, which the strategy counts. `node` is None without a gradient.
    """

    __slots__ = ("converted", "node", "numel", "storage", "width")

    def __init__(self, storage: Storage | None, numel: int, width: int, node: "Node | None" = None) -> None:
        self.storage = storage
        self.numel = numel
        self.width = width
        self.node = node
        self.converted: Tensor | None = None  # compiled code makes its copy in the other width only once

    def alias(self) -> "Tensor":
        """The same tensor as one call sees it, so that no copy outlives the call."""
        return Tensor(self.storage, self.numel, self.width, self.node)


# Given the gradient of a node's output, makes one for each input that needs it.
Backward = Callable[[Tensor, "Node"], list[Tensor]]


class Node:
    """One operation's place in the graph. Each of `inputs` is a node, with the numel and width of its output."""

    __slots__ = ("backward", "grad", "inputs", "saved")

    def __init__(self, inputs: "list[tuple[Node, int, int]]", backward: Backward) -> None:
        self.inputs = inputs
        self.backward = backward
        self.saved: Sequence[Storage | None] | None = ()  # None: dropped by checkpointing
        self.grad: Tensor | None = None


class _RecomputedError(Exception):
    """Ends a recomputation at its last saved tensor, as non-reentrant checkpointing does."""


class Tape:
    """Records nodes as forward runs, runs them backward, and keeps the peak of the live bytes."""

    def __init__(self, grad_enabled: bool = True) -> None:
        self.grad_enabled = grad_enabled
        self.live = self.peak = 0
        # Weight gradients leave `live` as they are finished: some strategies keep them and some do not.
        self.gradients = self.peak_with_gradients = 0
        self.written = self.kernels = 0
        self.copies = 1  # that each new storage stands for
        # These outlive the unit that makes them, and checkpointing does not drop them.
        self.until_forward_ends: list[Storage | None] = []
        self.until_backward_ends: list[Storage | None] = []
        self._nodes: list[Node] = []
        self._dropped: list[Node] | None = None  # in a checkpointed forward: the nodes that would have saved
        self._refilling: list[Node] | None = None  # in its recomputation: those that still wait
        self._recompute: Callable[[], None] | None = None

    @property
    def saves(self) -> bool:
        """Whether a node that is made now keeps what it saves."""
        return self.grad_enabled and self._dropped is None

    def allocate(self, size: int) -> Storage:
        """Bytes that are no tensor of the graph. Unless they are held, they only touch the peak."""
        return Storage(self, size)

    def reserve(self, size: int) -> Storage:
        """Likewise, for bytes whose writing is counted elsewhere."""
        storage = Storage(self, size)
        self.written -= storage.size
        self.kernels -= 1
        return storage

    def reach(self, size: int, *, with_gradients: int | None = None) -> None:
        """Notes a peak of so many bytes more, which another tape has worked out."""
        self.peak = max(self.peak, self.live + size)
        more = size if with_gradients is None else with_gradients
        self.peak_with_gradients = max(self.peak_with_gradients, self.live + self.gradients + more)

    def new(self, numel: int, width: int, node: Node | None = None) -> Tensor:
        return Tensor(Storage(self, numel * width), numel, width, node)

    def leaf(self, backward: Backward) -> Node | None:
        """A node with no inputs, such as a trained weight's."""
        if not self.grad_enabled:
            return None
        node = Node([], backward)
        if self._refilling is None:
            self._nodes.append(node)
        return node

    def node(self, inputs: Sequence[Tensor], backward: Backward, saved: Sequence[Tensor] = ()) -> Node | None:
        """The node of an operation on `inputs`, or None if no gradient flows through it."""
        if not self.grad_enabled:
            return None
        edges = []
        for tensor in inputs:
            if tensor.node:
                edges.append((tensor.node, tensor.numel, tensor.width))
        if not edges:
            return None
        node = Node(edges, backward)
        if self._refilling is None:
            self._nodes.append(node)
        if saved:
            self._save(node, saved)
        return node

    def _save(self, node: Node, tensors: Sequence[Tensor]) -> None:
        if self._dropped is not None:
            node.saved = None
            self._dropped.append(node)
        elif self._refilling is not None:  # the node of the first run takes them, and this one is never run
            self._refilling.pop().saved = [tensor.storage for tensor in tensors]
            if not self._refilling:
                raise _RecomputedError
        else:
            node.saved = [tensor.storage for tensor in tensors]

    def checkpoint(self, block: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Keeps the input alone, and runs the block again when backward first needs a saved tensor."""
        dropped = self._dropped = []
        output = block(x.alias())
        self._dropped = None

        def recompute() -> None:
            self._refilling = dropped[::-1]
            try:
                block(x.alias())
            except _RecomputedError:
                self.until_forward_ends.clear()
            self._refilling = None

        self._recompute = recompute
        return output

    def backward(self) -> None:
        """Runs backward from whichever nodes have been given a gradient."""
        while self._nodes:
            node = self._nodes.pop()
            if node.grad is not None:
                if node.saved is None and self._recompute:
                    self._recompute()
                self._run(node)
            node.saved = ()
        self._recompute = None

    def _run(self, node: Node) -> None:
        assert node.grad is not None
        grads = node.backward(node.grad, node)
        for index, (_, numel, width) in enumerate(node.inputs):
            if grads[index].numel != numel:  # the input was broadcast, so its gradient is summed
                grads[index] = self.new(numel, grads[index].width)
            if grads[index].width != width:
                grads[index] = self.new(numel, width)
        node.grad = None
        node.saved = ()
        for target, numel, width in node.inputs:
            if target.grad is None:
                target.grad = grads.pop(0)
            else:  # added in place where either is free to be overwritten
                del grads[0]
                target.grad = None
                target.grad = self.new(numel, width)
