"""How a time is taken: the median of five pipelined loops of about 50 ms, each blocked at its end."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

_LOOPS = 5
_LOOP_SECONDS = 0.05
_SLOW_SECONDS = 10  # a call that takes longer is timed once


class Contender(NamedTuple):
    call: Callable[[], Any]
    wait: Callable[[Any], Any]  # until the result of a call is ready


def _loop(contender: Contender, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        result = contender.call()
    contender.wait(result)
    return (time.perf_counter() - start) / calls


def _first_look(contender: Contender) -> float:
    """Roughly how many seconds a call takes."""
    calls, seconds = 1, _loop(contender, 1)
    while seconds < _SLOW_SECONDS and (seconds := _loop(contender, calls)) * calls < _LOOP_SECONDS / 10:
        calls *= 4
    return seconds


def microseconds(contenders: dict[str, Contender]) -> dict[str, float]:
    """The contenders take turns, so that a change in the machine's clock rate or load falls on all of them."""
    seconds = {name: _first_look(contender) for name, contender in contenders.items()}
    times = {name: [each] for name, each in seconds.items() if each < _SLOW_SECONDS}
    for name in [*times] * _LOOPS:  # a disturbed first look would otherwise make every loop too short
        times[name].append(_loop(contenders[name], max(1, round(_LOOP_SECONDS / min(times[name])))))
    seconds |= {name: statistics.median(each[1:]) for name, each in times.items()}
    return {name: 1e6 * each for name, each in seconds.items()}
