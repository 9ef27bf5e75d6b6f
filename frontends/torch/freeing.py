"""Where to cut a backward graph, so that its largest temporaries take the memory of saved tensors that are done with.

A part allocates its whole arena before it starts, and frees its arguments when it ends. In a network whose early layers
are the largest, one part would hold those layers' temporaries beside everything that the forward pass saved.
"""

from __future__ import annotations

from itertools import accumulate

from torch import fx

from hlo.frontends.torch.nodes import base_of, is_static, is_view, tensors_of

_WORTH_A_CUT = 32 << 20  # bytes of one tensor
_TEMPORARIES = 4  # of the largest size, that an arena may hold


def _nbytes(node: fx.Node) -> int:
    return sum(x.numel() * x.element_size() for x in tensors_of(node))


def freeing_point(graph: fx.Graph) -> fx.Node | None:
    """The first node of the second part. A layer's temporaries are taken to be as large as what was saved for it."""
    if not all(is_static(node) for node in graph.nodes if node.op != "output"):
        return None
    nodes = [node for node in graph.nodes if node.op == "call_function" and not is_view(node)]
    reads = [[base_of(source) for source in node.all_input_nodes] for node in nodes]
    last_reads = {value: step for step, values in enumerate(reads) for value in values}
    arguments = graph.find_nodes(op="placeholder")
    saved = {node: _nbytes(node) for node in arguments if not node.name.startswith("primals")}  # the user holds those
    largest = [max((saved.get(value, 0) for value in values), default=0) for values in reads]
    before, after = [0, *accumulate(largest, max)], [*accumulate(reversed(largest), max)][::-1]
    crossing, freed, choices = 0, 0, []
    for step, node in enumerate(nodes):
        if after[step] >= max(2 * before[step], _WORTH_A_CUT) and freed >= _TEMPORARIES * after[step]:
            choices.append((crossing, step))
        dying = {value for value in reads[step] if last_reads[value] == step}
        freed += sum(saved.get(value, 0) for value in dying)
        crossing += _nbytes(node) * (node in last_reads) - sum(_nbytes(x) for x in dying if x.op == "call_function")
    return nodes[min(choices)[1]] if choices else None
