"""Runs several trips of a data-dependent loop for each test that the graph makes.

A graph's while node takes about as long as eight small kernels. So a small body is repeated within one trip of the
node, and each of its kernels does nothing if the loop has already ended.
"""

from __future__ import annotations

from dataclasses import replace

from hlo.backends.runtime.program import Argument, Launch, Place, TritonCode, While
from hlo.backends.triton import IMPORTS

_KERNELS_PER_TEST = 48  # at worst, this many run for nothing
_MAX_REPEATS = 8
_MAX_CTAS = 4096  # a larger kernel outlasts the test, and takes a while even to do nothing


def speculate(loop: While, latch: Place) -> While | None:
    """The loop with its body repeated, if that helps. `latch` is a byte that nothing else uses while it runs.

    A trip may change the predicate before its last kernel, so its first kernel copies that to the latch for the rest.
    """
    body = [step for step in loop.body if isinstance(step, Launch) and isinstance(step.code, TritonCode)]
    if loop.trip_count is not None or loop.condition or not body or len(body) < len(loop.body):
        return None
    repeats = min(_KERNELS_PER_TEST // len(body), _MAX_REPEATS)
    if repeats < 2 or any(not 0 < step.code.grid <= _MAX_CTAS for step in body):
        return None
    first, *rest = body
    if _writes(first, loop.predicate):
        first, rest = _idle(first), body
    trip = (_guarded(first, loop.predicate, latch), *(_guarded(step, latch) for step in rest))
    return replace(loop, body=trip * repeats)


def _writes(launch: Launch, place: Place) -> bool:
    spans = zip(launch.code.arguments, launch.arguments, launch.sizes, strict=True)
    return any(
        argument.written and start[:2] == place[:2] and start.offset <= place.offset < start.offset + size
        for argument, start, size in spans
    )


def _idle(launch: Launch) -> Launch:
    """A kernel that does nothing, to go before one that cannot both read the predicate and change it."""
    assert isinstance(launch.code, TritonCode)
    source = f"{IMPORTS}@triton.jit\ndef latch_kernel():\n    pass\n"
    code = TritonCode("latch_kernel", source, (), 1, num_warps=1, dependent_launch=launch.code.dependent_launch)
    return Launch(code, (), launch.instruction)


def _guarded(launch: Launch, flag: Place, latch: Place | None = None) -> Launch:
    code = launch.code
    assert isinstance(code, TritonCode)
    own = [f"a{number}" for number in range(len(code.arguments))]
    places = (flag, latch) if latch else (flag,)
    lines = ["gdc_wait()", "gdc_launch_dependents()"] if code.dependent_launch else []
    lines += ["going = tl.load(flag)"]
    lines += ["tl.store(latch, going, mask=tl.program_id(0) == 0)"] if latch else []
    lines += ["if going != 0:", f"    {code.name}({', '.join(own)})"]
    name, parameters = f"{code.name}_if", ", ".join([*own, *("flag", "latch")[: len(places)]])
    source = f"{code.source}\n\n@triton.jit\ndef {name}({parameters}):\n" + "".join(f"    {line}\n" for line in lines)
    waited_for = (replace(argument, early=False) for argument in code.arguments)
    arguments = (*waited_for, *(Argument("u8", written=place is latch) for place in places))
    guarded = replace(code, name=name, source=source, arguments=arguments)
    return Launch(guarded, (*launch.arguments, *places), launch.instruction, (*launch.sizes, *(1 for _ in places)))
