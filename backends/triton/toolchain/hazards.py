"""Reads machine code for writes to the registers from which the matrix units take a product's A operand.

Both Triton and ptxas have emitted such writes, and the result is then wrong only at some sizes or some of the time.
"""

import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence

_PRODUCT = re.compile(r"[A-Z]GMMA\S* R\d+, (?:R(\d+), )?gdesc\[")
_WAIT = re.compile(r"WARPGROUP\.DEPBAR\.LE gsb0, (0x\w+)")
_JUMP = re.compile(r"BRA.*`\((\.L\w+)\)")


def disassemble(cubin: bytes, nvdisasm: str) -> list[str]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        # Its analysis of data flow takes a quarter of the time, and only names the targets of indirect jumps.
        command = [nvdisasm, "--print-code", "--no-dataflow", file.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return [re.sub(r"/\*\w+\*/", "", line).strip() for line in text.splitlines()]


def find(lines: Sequence[str]) -> list[str]:
    """The instructions at fault."""
    return [*_while_in_flight(lines), *_while_held(lines)]


def unreadable(lines: Sequence[str]) -> str | None:
    """What `find` would not understand, in code that takes some product's A operand from registers."""
    for line in lines:
        forms = (("GMMA.", _PRODUCT), ("WARPGROUP.DEPBAR", _WAIT), ("BRA ", _JUMP))
        if any(word in line and not form.search(line) for word, form in forms):
            return f"`{line}`"
    if not any(map(_left_side, lines)):
        return "a listing with no such product"
    return None if any(map(_WAIT.search, lines)) else "a listing with no wait for its products"


def _while_in_flight(lines: Sequence[str]) -> Iterator[str]:
    """A product reads its A operand until it is waited for, which may be in a loop's next trip."""
    committed: list[set[int]] = []
    issued: set[int] = set()
    for line in (each for number, last in enumerate(lines) for each in (last, *_loop_ending_at(lines, number))):
        issued |= _left_side(line)
        if "GMMA" in line and "gsb0" in line:
            committed, issued = [*committed, issued], set()
        elif wait := _WAIT.search(line):
            committed = committed[max(len(committed) - int(wait[1], 16), 0) :]
        elif issued.union(*committed) & _written(line):
            yield line


def _while_held(lines: Sequence[str]) -> Iterator[str]:
    """An A operand that comes from before a loop is needed on every trip, as no kernel of ours carries one."""
    for number in range(len(lines)):
        made: set[int] = set()
        held: set[int] = set()
        for line in _loop_ending_at(lines, number):
            held |= _left_side(line) - made
            made |= _written(line)
            if held & _written(line):
                yield line


def _loop_ending_at(lines: Sequence[str], number: int) -> Sequence[str]:
    jump = _JUMP.search(lines[number]) if re.match(r"@|BRA\S* !?U?P\d", lines[number]) else None
    return lines[lines.index(f"{jump[1]}:") : number] if jump and f"{jump[1]}:" in lines[:number] else []


def _left_side(line: str) -> set[int]:
    first = _PRODUCT.search(line)
    return set(range(int(first[1]), int(first[1]) + 4)) if first and first[1] else set()


def _written(line: str) -> set[int]:
    write = re.match(r"(?:@\S+ )?(?!ST|RED|\w*GMMA)(\S+) (?:PT, )?R(\d+),", line)
    if not write:
        return set()
    width = (
        4 if re.search(r"\.128|LDSM.*\.4", write[1]) else 2 if re.search(r"\.64|WIDE|CS2R|LDSM.*\.2", write[1]) else 1
    )
    return set(range(int(write[2]), int(write[2]) + width))
