"""The back end that runs a module in NumPy, one op at a time."""

from collections.abc import Callable, Sequence

import numpy as np

from hlo.backends.interface import ModuleBackend, register
from hlo.backends.triton import targets
from hlo.backends.triton.schedule import ranking
from hlo.evaluate import Array, evaluate, flatten, unflatten
from hlo.ir import Module


def load(module: Module) -> Callable[[Sequence[Array]], list[Array]]:
    """A function from the flat arguments to the flat results, which share no memory with anything else."""

    def run(arrays: Sequence[Array]) -> list[Array]:
        remaining = iter(arrays)
        arguments = [unflatten(parameter.shape, remaining) for parameter in module.entry.parameters]
        return [np.array(result, order="C") for result in flatten(evaluate(module.entry, arguments))]

    return run


# It takes the module as it is optimised for an H100, so that it can check every pass.
register(
    ModuleBackend(
        name="interpreter",
        target=lambda: targets.H100,
        cost=ranking.COST_MODEL,
        load=load,
        last_stage="schedule",
        holds_values_on_host=True,
    )
)
