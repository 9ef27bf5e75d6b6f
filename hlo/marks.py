"""The facts that our passes record on instructions.

Each is one key of the instruction's `frontend_attributes`, so it survives printing and parsing, and dumps show it.
Setting one leaves the other keys as they are, ours and the front end's alike.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

from hlo.attributes import Verbatim
from hlo.ir import Instruction

ATTRIBUTE = "frontend_attributes"

_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|[^"{}\[\],]+|.')


@lru_cache(maxsize=1024)
def _entries(text: str) -> Mapping[str, str]:
    """The text of each value, by its key. A value is a string or a JSON object."""
    entries, depth = [""], 0
    for token in _TOKEN.findall(text[1:-1]):
        depth += (token in ("{", "[")) - (token in ("}", "]"))
        if token == "," and not depth:
            entries.append("")
        else:
            entries[-1] += token
    pairs = (entry.partition("=") for entry in entries if entry.strip())
    return {key.strip(): value.strip() for key, _, value in pairs}


@dataclass(frozen=True)
class _Mark:
    key: str

    def clear(self, op: Instruction) -> None:
        self._write(op, None)

    def _read(self, op: Instruction) -> str | None:
        attribute = op.attributes.get(ATTRIBUTE)
        return _entries(attribute.text).get(self.key) if attribute else None

    def _write(self, op: Instruction, value: str | None) -> None:
        old = op.attributes.pop(ATTRIBUTE, None)
        entries = {**(_entries(old.text) if old else {}), self.key: value}
        if kept := [f"{key}={text}" for key, text in sorted(entries.items()) if text is not None]:
            op.attributes[ATTRIBUTE] = Verbatim(f"{{{','.join(kept)}}}")


class Flag(_Mark):
    """A fact that holds of an instruction or does not."""

    def is_on(self, op: Instruction) -> bool:
        return self._read(op) == '"true"'

    def set(self, op: Instruction) -> None:
        self._write(op, '"true"')


class Label(_Mark):
    """A word or a sentence about an instruction."""

    def of(self, op: Instruction) -> str | None:
        value = self._read(op)
        return None if value is None else value.strip('"')

    def set(self, op: Instruction, text: str) -> None:
        plain = " ".join(text.replace('"', "'").replace("\\", "/").split())
        self._write(op, f'"{plain}"')


# A function of attention's scores, say, that needs only the accuracy of 16-bit floats.
APPROXIMATE = Flag("approximate")
# A sort whose rows rise and then fall, which takes a sorting network far fewer steps.
BITONIC = Flag("bitonic")
# A narrowing `convert` whose operand always fits, so that widening it again gives that operand.
EXACT = Flag("exact")
# A value that had several users before fusion copied it. Every copy must round in the same way.
SHARED = Flag("shared")
# A fill that a loop wholly overwrites: it needs memory, and no kernel.
UNREAD = Flag("unread")

# Which row of `passes.fusion.kinds` a `kCustom` fusion belongs to.
FUSION_KIND = Label("fusion_kind")

# Why a fusion's result was not merged into its consumers.
NOT_FUSED = Label("not_fused")
# On the row maximum of a softmax between two matrix products: why they did not become one kernel.
NOT_ATTENTION = Label("not_attention")
# Why a `while` runs as a loop of kernels, and not as one kernel.
NOT_LOOP_KERNEL = Label("not_loop_kernel")
