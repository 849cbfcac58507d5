"""The backward pass for fake CUDA tensors. torch's engine would ask the driver for streams."""

from collections import Counter
from unittest import mock

import torch
from torch.autograd.function import BackwardCFunction


def gradients(output, inputs):
    """`torch.autograd.grad`, for leaves."""
    found = {}
    backward(output, arrive=found.__setitem__)
    by_identity = {id(leaf): gradient for leaf, gradient in found.items()}
    return tuple(by_identity[id(x)] for x in ([inputs] if torch.is_tensor(inputs) else inputs))


def backward(loss, after_node=lambda: None, arrive=None):
    # Outside the engine, a checkpoint would run again for each tensor that is asked of it.
    with mock.patch.object(torch._C, "_current_graph_task_id", return_value=0), torch.no_grad():
        _run_graph(loss, after_node, arrive or _accumulate)


def _run_graph(loss, after_node, arrive):
    """Run each node of the graph once all nodes that feed it a gradient have run."""
    feeders, gradients = _count_feeders(loss.grad_fn), {loss.grad_fn: {0: torch.ones_like(loss)}}
    ready = [loss.grad_fn]
    while ready:
        node = ready.pop()
        for (parent, slot), gradient in _apply(node, gradients.pop(node, {}), arrive):
            if gradient is not None:
                like, sums = parent._input_metadata[slot], gradients.setdefault(parent, {})
                gradient = gradient.sum_to_size(like.shape).to(like.dtype)
                sums[slot] = sums[slot] + gradient if slot in sums else gradient
            feeders[parent] -= 1
            if not feeders[parent]:
                ready.append(parent)
        after_node()


def _count_feeders(root):
    feeders, unvisited = Counter(), [root]
    while unvisited:
        for parent, _ in unvisited.pop().next_functions:
            feeders[parent] += 1
            if parent is not None and feeders[parent] == 1:
                unvisited.append(parent)
    return feeders


def _apply(node, given, arrive):
    """Each of the node's edges, with the gradient that it sends along it."""
    inputs = [given.get(slot) for slot in range(len(node._input_metadata))]
    if hasattr(node, "variable"):
        arrive(node.variable, *inputs)
        return []
    is_custom = isinstance(node, BackwardCFunction)
    outputs = node.apply(*inputs) if is_custom else node(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    has_edge = (
        node.needs_input_grad if is_custom else [p is not None for p, _ in node.next_functions]
    )
    edges = [edge for edge in node.next_functions if edge[0] is not None]
    return zip(edges, [g for g, has in zip(outputs, has_edge, strict=False) if has], strict=True)


def _accumulate(weight, gradient):
    """As the engine does, take over a gradient that has the weight's layout, and copy any other."""
    if gradient is not None and weight.grad is not None:
        weight.grad += gradient
    elif gradient is not None:
        fits = gradient.is_sparse or layout(gradient) == layout(weight)
        weight.grad = gradient if fits else torch.empty_like(weight).copy_(gradient)


def layout(tensor):
    """The strides that matter: an axis of length 1 may have any."""
    return tuple((n, s if n > 1 else 0) for n, s in zip(tensor.shape, tensor.stride(), strict=True))
