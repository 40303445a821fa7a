"""Reads the text of a compiled program into its computations and their instructions."""

import math
import re
from typing import NamedTuple

_COMPUTATION = re.compile(r"(ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\(([^)]*)\)(.*)")
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")


class Array(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    bits: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Instruction(NamedTuple):
    name: str
    opcode: str
    results: list[Array]
    operands: list["Instruction"]
    literal: str  # What stands between its parentheses, which for a parameter is its number.
    attributes: str

    @property
    def bytes(self) -> int:
        return sum(array.size * array.bits // 8 for array in self.results)

    def attribute(self, pattern: str) -> str | None:
        """The first group of a regular expression, looked for among its attributes."""
        found = re.search(pattern, self.attributes)
        return found[1] if found else None


class Computation(NamedTuple):
    instructions: list[Instruction]
    root: Instruction


class Module(NamedTuple):
    computations: dict[str, Computation]
    entry: Computation

    def called(self, instruction: Instruction, *keys: str) -> list[Computation]:
        """The computations that it names under these keys, such as "body"."""
        lists = re.findall(rf"\b(?:{'|'.join(keys)})=(\{{[^}}]*\}}|%[\w.-]+)", instruction.attributes)
        return [self.computations[name] for name in re.findall(r"%([\w.-]+)", " ".join(lists))]


def parse_module(text: str) -> Module:
    computations: dict[str, Computation] = {}
    known: dict[str, Instruction] = {}
    entry = current = root = ""
    for line in text.splitlines():
        header = _COMPUTATION.match(line)
        if header:
            is_entry, current = header.groups()
            known = {}
            if is_entry:
                entry = current
            continue
        if not current:
            continue
        found = _INSTRUCTION.match(line)
        if found:
            is_root, name, shape, opcode, inside, attributes = found.groups()
            operands = [known[operand] for operand in re.findall(r"%([\w.-]+)", inside)]
            known[name] = Instruction(name, opcode, _arrays_in(shape), operands, inside, attributes)
            if is_root:
                root = name
        elif line == "}":
            computations[current] = Computation(list(known.values()), known[root])
            current = ""
    return Module(computations, computations[entry])


def _arrays_in(shape: str) -> list[Array]:
    return [
        Array(dtype, tuple(int(size) for size in sizes.split(",") if size), int(bits or 8))
        for dtype, bits, sizes in _ARRAY.findall(shape)
    ]
