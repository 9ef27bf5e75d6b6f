"""Turns StableHLO, as text or bytecode, and XLA's binary protos into HLO text.

jaxlib does the work. It aborts on some inputs, so it gets a process of its own, which runs this file as a script.
"""

import re
import subprocess
import sys
from typing import Any, Literal

Format = Literal["mlir", "proto"]

_MLIR_MAGIC = b"ML\xefR"
_MLIR_START = re.compile(r'#\w+\s*=|module\b|func\.func\b|"builtin\.module"')
_MLIR_PLACE = re.compile(r"^.*?-:(\d+):(\d+): error: ", re.DOTALL)
_PROTO_WRAPPERS = 2  # an HloSnapshot holds an HloProto, which holds the module, each as its first field
_REFUSED = 3  # the child's exit status


def is_mlir_text(text: str, start: int) -> bool:
    return bool(_MLIR_START.match(text, start)) and "func.func" in text


def binary_format(data: bytes) -> Format | None:
    if data.startswith(_MLIR_MAGIC):
        return "mlir"
    # The tag of a proto's first field is a line break, but those of its second and third are in no text.
    return "proto" if data.startswith(b"\n") and b"\x12" in data and b"\x1a" in data else None


def to_hlo_text(data: bytes, form: Format, filename: str, first_line: int = 1) -> str:
    from hlo.errors import ParseError

    done = subprocess.run([sys.executable, "-P", __file__, form], input=data, capture_output=True, check=False)
    if done.returncode == 0:
        return done.stdout.decode(errors="replace")
    what = "StableHLO" if form == "mlir" else "an HLO proto"
    if done.returncode != _REFUSED:
        last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2] if done.returncode > 0 else ""
        raise ParseError(f"{filename}: jaxlib crashed as it read this as {what}. {last}".rstrip())
    reason, place = done.stdout.decode(errors="replace"), filename
    if found := _MLIR_PLACE.match(reason):
        reason, place = reason[found.end() :], f"{filename}:{first_line + int(found[1]) - 1}:{found[2]}"
    first = "".join(filter(str.isprintable, reason.strip().partition("\n")[0]))
    raise ParseError(f"{place}: jaxlib cannot read this as {what}: {first[:500]}")


def first_field(message: bytes) -> bytes:
    """A tag, a length in groups of seven bits, and that many bytes."""
    length = 0
    for count, byte in enumerate(message[1:6]):
        length |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return message[count + 2 :][:length]
    return b""


def _from_proto(data: bytes, wrappers: int) -> Any:
    from jaxlib import xla_client

    try:
        return xla_client.hlo.HloModule.from_serialized_hlo_module_proto(data)
    except RuntimeError:
        if not wrappers or not first_field(data).startswith(b"\n"):
            raise
        return _from_proto(first_field(data), wrappers - 1)


def _convert(data: bytes, form: str) -> str:
    from jaxlib import _jax, xla_client

    if form == "mlir":
        module = _jax.mlir.mlir_module_to_xla_computation(data).as_hlo_module()
    else:
        module = _from_proto(data, _PROTO_WRAPPERS)
    style = xla_client.hlo.HloPrintOptions.short_parsable()
    style.print_metadata = True
    return str(module.to_string(style))


if __name__ == "__main__":
    try:
        sys.stdout.buffer.write(_convert(sys.stdin.buffer.read(), sys.argv[1]).encode(errors="replace"))
    except (RuntimeError, ValueError) as error:
        sys.stdout.buffer.write(str(error).encode(errors="replace"))
        sys.exit(_REFUSED)
