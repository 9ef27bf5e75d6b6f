"""Changes to Triton's PTX that steer round faults in Triton and in ptxas. `faults` lists them."""

import re
from collections import Counter

_WARP_GROUP = 128  # threads
_LEFT_IN_REGISTERS = re.compile(r"wgmma\.mma_async\S*\s+\{[^}]*\},\s*\{([^}]*)\}")
_LEFT_IN_SHARED = re.compile(r"wgmma\.mma_async\S*\s+\{[^}]*\},\s*%rd\d+,")
_COPY = re.compile(r"mov\.b32\s+(%r\d+), (%r\d+);")
_WIDE_SUM = re.compile(r"(?:add\.s64|or\.b64)\s+(%rd\d+), (%rd\d+), (-?\d+);")
_PACKED_INTEGERS = re.compile(r"\b((?:add|min|max)\.[su]16)x2\s+(%\w+), ([^,;]+), ([^,;]+);")
_BLOCK = re.compile(r"^\$L__BB\w+:", re.MULTILINE)


def lacks_a_buffer(ttgir: str) -> bool:
    """Whether a loop may copy a later trip's operand over one that a product still reads, unless it waits for them all.

    A pipeline has a buffer for each copy in flight. Triton adds one for the product, but not if anything else reads the
    operand too (`loadRequiresAdditionalBuffer`).
    """
    rings: dict[str, int] = {}  # the line that allocates what a name is a view of. Names recur in different regions
    spare: Counter[int] = Counter()  # a ring's buffers, less the copies into it before the loop and in it
    multiplied: set[int] = set()
    for number, line in enumerate(ttgir.splitlines()):
        named = {rings.get(name, -1) for name in re.findall(r"%[\w#]+", line)} - {-1}
        if found := re.search(r"(%\S+) = ttg\.local_alloc : \(\) -> !ttg\.memdesc<(\d+)x", line):
            rings[found[1]], spare[number] = number, int(found[2])
        elif found := re.search(r"(%\S+) = ttg\.(?:memdesc_\w+ (%[\w#]+)|local_alloc)", line):
            rings[found[1]] = rings.get(found[2], -1)
        elif "copy_global_to_local" in line:
            spare.subtract(named)
        elif "warp_group_dot " in line:
            multiplied |= named
    return any(spare[ring] < 0 for ring in multiplied)


def reads_registers(ptx: str) -> bool:
    """Whether the matrix units take the A operand of some product from registers."""
    return bool(_LEFT_IN_REGISTERS.search(ptx))


def unknown_products(ptx: str) -> int:
    """How many products of the matrix units are written in a form that the repairs would miss."""
    return ptx.count("wgmma.mma_async") - len(_LEFT_IN_REGISTERS.findall(ptx)) - len(_LEFT_IN_SHARED.findall(ptx))


def without_negations(ptx: str) -> str:
    """ptxas 12.8 and 12.9 drop a negation that feeds a three-way integer minimum or maximum. So -x becomes ~(x - 1)."""
    return re.sub(r"\bneg\.s(16|32)\s+(%\w+), (%\w+);", r"add.s\1 \2, \3, -1; not.b\1 \2, \2;", ptx)


def without_packed_integers(ptx: str) -> str:
    """LLVM pairs up arithmetic on small indices. Where ptxas 12.8 or 12.9 needs only one half of such a sum, it can
    lose the constant term (triton-lang/triton#11581). So each half gets an instruction of its own."""

    def apart(found: re.Match[str]) -> str:
        instruction, result, left, right = found.groups()
        lines = [".reg .b32 pair", ".reg .b16 left<2>, right<2>"]
        for name, operand in (("left", left), ("right", right)):
            lines += [f"mov.b32 pair, {operand}", f"mov.b32 {{{name}0, {name}1}}, pair"]
        lines += [f"{instruction} left{half}, left{half}, right{half}" for half in range(2)]
        return f"{{ {'; '.join(lines)}; mov.b32 {result}, {{left0, left1}}; }}"

    return _PACKED_INTEGERS.sub(apart, ptx)


def with_descriptors_apart(ptx: str) -> str:
    """The matrix units find a tile by a descriptor: its address, plus a constant whose high word gives its layout.

    Where two layouts share one address, ptxas 12.8 may build the second from a register that it never wrote. So those
    descriptors are put together from their words. An address has 14 bits, and nothing carries into the high word.
    """
    descriptors = set(re.findall(r"%rd\d+", "".join(re.findall(r"wgmma\.mma_async[^;]*", ptx))))
    layouts = {(base, int(bits) >> 32) for name, base, bits in _WIDE_SUM.findall(ptx) if name in descriptors}
    counts = Counter(base for base, _ in layouts)

    def from_words(found: re.Match[str]) -> str:
        name, base, bits = found.groups()
        if name not in descriptors or counts[base] < 2 or not re.search(rf"cvt\.u64\.u32\s+{base},", ptx):
            return found[0]
        high, low = divmod(int(bits) % 2**64, 2**32)
        step = "or.b32" if found[0].startswith("or") else "add.u32"
        return f"{{ .reg .b32 low; cvt.u32.u64 low, {base}; {step} low, low, {low}; mov.b64 {name}, {{low, {high}}}; }}"

    return _WIDE_SUM.sub(from_words, ptx)


def with_barriers(ptx: str) -> str:
    """Four warps wait only for their own products, yet Triton may let them go on to overwrite shared memory that
    four others still read (its pull request 9484). So unless a barrier comes first, each wait gets one."""
    threads = re.search(r"\.reqntid (\d+)", ptx)
    if not threads or int(threads[1]) <= _WARP_GROUP:
        return ptx
    unguarded = r"(?=(?:(?!bar\.sync|wgmma\.wait_group).)*?(?:st\.shared|stmatrix|cp\.async|\$L__BB))"
    return re.sub(rf"(wgmma\.wait_group\.sync\.aligned \d+;){unguarded}", r"\1 bar.sync 0;", ptx, flags=re.DOTALL)


def with_whole_waits(ptx: str) -> str:
    """Triton lets products run on into a loop's next trip, which may overwrite their registers (its issue 9433).

    So the wait after a trip's last product becomes a wait for them all.
    """
    last_wait = r"(wgmma\.wait_group\.sync\.aligned) [1-9]\d*(?=(?:(?!wgmma\.mma_async).)*?\$L__BB)"
    return re.sub(last_wait, r"\1 0", ptx, flags=re.DOTALL)


def with_held_a_operands_kept(ptx: str) -> str:
    """ptxas 12.8 and 12.9 may reuse the registers of an A operand that only a loop's later trips still need.

    So those that come from an earlier block are used once more at the end, by stores that never happen.
    """
    held: dict[str, None] = {}
    for block in _BLOCK.split(ptx):
        for product in _LEFT_IN_REGISTERS.finditer(block):
            before = block[: product.start()]
            copies = dict(_COPY.findall(before))  # Triton 3.9 gives a product copies, which ptxas merges again
            others = _COPY.sub("", before)
            for name in re.findall(r"%\w+", product[1]):
                while name in copies:
                    name = copies.pop(name)
                if not re.search(rf"{name}\b", others):
                    held[name] = None
    if not held:
        return ptx
    stores = "".join(f"@never st.volatile.shared.b32 [depth], {name}; " for name in held)
    uses = f"{{ .reg .pred never; .reg .b32 depth; mov.u32 depth, %ctaid.z; setp.ne.u32 never, depth, 0; {stores}}}"
    return re.sub(r"^\s*ret;", f"{uses}\nret;", ptx, flags=re.MULTILINE)
