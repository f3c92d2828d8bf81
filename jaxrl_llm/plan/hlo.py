"""The work in a compiled program, read from its optimised HLO: each kernel's bytes and arithmetic, loop by loop.

The compiler's own counts take every loop body once. Here a loop is known by the name scope that it was traced in, and
the caller says how many turns each such loop takes.
"""

import collections
import functools
import itertools
import math
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"\s*(?:ROOT )?%?([\w.-]+) = (.*?) ([a-z][\w-]*)\((.*?)\)(?:, (.*))?$")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_COLLECTIVE = re.compile(r"(all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(-start)?")
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all", "opt-barrier", "partition-id"}
_READS_A_PART = {"slice", "dynamic-slice", "gather"}
_WRITES_A_PART = {"scatter": 2, "dynamic-update-slice": 1}  # With the place of the new values among the operands.
_EXPERT_TILE = 128


class Array(NamedTuple):
    bits: int
    shape: tuple[int, ...]

    @property
    def bytes(self) -> float:
        return self.bits / 8 * math.prod(self.shape)


class Instruction(NamedTuple):
    name: str
    results: list[Array]
    opcode: str
    operands: list[str]
    attributes: str

    @property
    def bytes(self) -> float:
        return sum(x.bytes for x in self.results)

    @property
    def scopes(self) -> list[str]:
        """The name scopes that it was traced in, from the outermost. Each loop round it adds "while" and "body"."""
        path = re.search(r'op_name="([^"]*)"', self.attributes)
        return re.findall(r"\w+", path[1]) if path else []

    def callee(self, role: str) -> str | None:
        found = re.search(rf"\b{role}=%?([\w.-]+)", self.attributes)
        return found[1] if found else None


class Kernel(NamedTuple):
    """One operation that a device runs, so many `times` in a call of the program."""

    instruction: Instruction
    loops: tuple[str, ...]
    """The scopes of the loops round it, from the outermost."""
    times: float
    memory_bytes: float = 0.0
    flops: float = 0.0
    collective_bytes: float = 0.0
    sends_weights: bool = False
    """Whether it is a collective that sends something which no turn of the loop round it changes."""


class Module:
    """The text of one program for one device."""

    def __init__(self, text: str) -> None:
        found = _COMPUTATION.findall(text)
        self._bodies = {name: body for _, name, body in found}
        self._entry = next(name for is_entry, name, _ in found if is_entry)
        self._parsed = functools.cache(self._parse)

    def kernels(self, trips: Mapping[str, float], expert_rows: float = math.inf) -> Iterator[Kernel]:
        """All that runs, with each loop and branch too, as a kernel that does nothing.

        Args:
            trips: by scope, a loop's turns each time that it is reached.
            expert_rows: how many of a grouped product's rows at most have an expert on this device.
        """
        return self._walk(self._entry, (), 1.0, trips, expert_rows)

    def _walk(
        self, name: str, loops: tuple[str, ...], times: float, trips: Mapping[str, float], expert_rows: float
    ) -> Iterator[Kernel]:
        computation = self._parsed(name)
        unchanging = _unchanging(computation)
        for x in computation.values():
            sends_weights = not unchanging.isdisjoint(x.operands)
            if x.opcode == "while":
                scope, turns = self._turns(x, trips)
                yield Kernel(x, loops, times)
                yield from self._walk(str(x.callee("body")), (*loops, scope), times * turns, trips, expert_rows)
            elif x.opcode == "conditional":  # Every branch is counted, which is an upper bound.
                yield Kernel(x, loops, times)
                named = re.findall(
                    r"branch_computations=\{(.*?)\}|(?:true|false)_computation=(%?[\w.-]+)", x.attributes
                )
                for branch in re.findall(r"[\w.-]+", " ".join(map("".join, named))):
                    yield from self._walk(branch, loops, times, trips, expert_rows)
            elif x.opcode in ("call", "async-start"):
                called = self._walk(str(x.callee("to_apply") or x.callee("calls")), loops, times, trips, expert_rows)
                yield from (y._replace(sends_weights=sends_weights and y.collective_bytes > 0) for y in called)
            elif _COLLECTIVE.fullmatch(x.opcode):
                yield Kernel(x, loops, times, collective_bytes=self._sent(x, computation), sends_weights=sends_weights)
            elif x.opcode not in _FREE and not x.opcode.endswith("-done"):
                inner = self._parsed(callee) if x.opcode == "fusion" and (callee := x.callee("calls")) else None
                flops = sum(_flops(y, inner or computation, expert_rows) for y in (inner or {"": x}).values())
                yield Kernel(x, loops, times, _traffic(x, computation, inner), flops)

    def _parse(self, name: str) -> dict[str, Instruction]:
        found = {}
        for match in filter(None, map(_INSTRUCTION.match, self._bodies[name].splitlines())):
            arrays = _ARRAY.findall(match[2])
            results = [Array(int(bits or 8), tuple(map(int, re.findall(r"\d+", shape)))) for bits, shape in arrays]
            found[match[1]] = Instruction(
                match[1], results, match[3], re.findall(r"%([\w.-]+)", match[4]), match[5] or ""
            )
        return found

    @staticmethod
    def _sent(x: Instruction, computation: Mapping[str, Instruction]) -> float:
        """The larger of its input and its output. An all-reduce passes that twice."""
        given = sum(computation[name].bytes for name in x.operands)
        returned = x.bytes - given * (x.opcode in ("all-gather-start", "collective-permute-start"))
        return max(given, returned) * (2 if x.opcode.startswith("all-reduce") else 1)

    @staticmethod
    def _turns(loop: Instruction, trips: Mapping[str, float]) -> tuple[str, float]:
        if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', loop.attributes):
            return "", int(known[1])
        for scope in itertools.takewhile(lambda scope: scope != "body", reversed(loop.scopes)):
            if scope in trips:
                return scope, trips[scope]
            if layers := re.fullmatch(r"layers_x(\d+)", scope):  # For a compiler that does not note the count.
                return "", int(layers[1])
        return "", 1


def _unchanging(body: Mapping[str, Instruction]) -> set[str]:
    """The values of a loop's body that it hands on as it got them, and all that is computed from those alone."""
    returned = list(body.values())[-1].operands
    found: set[str] = set()
    fixed: set[str] = set()  # Those, and the values that depend on no input.
    for x in body.values():
        place = re.search(r"index=(\d+)", x.attributes) if x.opcode == "get-tuple-element" else None
        if place and body[x.operands[0]].opcode == "parameter":
            if returned[int(place[1]) : int(place[1]) + 1] == [x.name]:
                found.add(x.name)
                fixed.add(x.name)
        elif x.opcode != "parameter" and fixed.issuperset(x.operands):
            fixed.add(x.name)
            if not found.isdisjoint(x.operands):
                found.add(x.name)
    return found


def _traffic(x: Instruction, computation: Mapping[str, Instruction], inner: Mapping[str, Instruction] | None) -> float:
    """The bytes that a kernel reads and writes. A slice of an array, or a write in place, counts only for its part."""
    if inner is None:
        sources, inner = [computation[name] for name in set(x.operands)], {**computation, x.name: x}
        users = {source.name: [x] for source in sources}
    else:
        sources, users = [y for y in inner.values() if y.opcode == "parameter"], collections.defaultdict(list)
        for y in inner.values():
            for name in y.operands:
                users[name].append(y)

    def touched(source: Instruction) -> tuple[float, float]:
        """The bytes that are read of it, and those of the result that lie in its place and stay as they are."""
        read = kept = 0.0
        for user in users.get(source.name, ()):
            is_first = user.operands[0] == source.name
            if user.opcode in ("bitcast", "reshape") and user is not x:
                more = touched(user) if users.get(user.name) else (source.bytes, 0.0)
                read, kept = read + more[0], max(kept, more[1])
            elif user.opcode in _READS_A_PART and is_first:
                read += source.results[0].bits / 8 * math.prod(user.results[0].shape)
            elif user.opcode in _WRITES_A_PART and is_first:
                kept = source.bytes - inner[user.operands[_WRITES_A_PART[user.opcode]]].bytes
            else:
                read += source.bytes
        return min(read, source.bytes), max(kept, 0.0)

    reads, kept = zip((0.0, 0.0), *map(touched, sources), strict=True)
    return sum(reads) + max(x.bytes - sum(kept), 0.0)


def _flops(x: Instruction, computation: Mapping[str, Instruction], expert_rows: float) -> float:
    """Of a matrix product, whether it is XLA's, cuBLAS's, cuDNN's attention or a grouped one. All else counts as 0."""
    if x.opcode not in ("dot", "custom-call"):
        return 0.0
    shapes = [y.shape for name in x.operands for y in computation[name].results]
    if "__cudnn$fmha" in x.attributes:
        products = 5 if "Backward" in x.attributes else 2
        return 2 * products * math.prod(shapes[0]) * shapes[1][2]
    if {"grouped_product", "grouped_weight_gradient"} & {*x.scopes} and "mosaic" in x.attributes:
        everything = [*shapes, *(y.shape for y in x.results)]
        experts, *widths = next(shape for shape in everything if len(shape) == 3)
        rows = next(shape[0] for shape in everything if len(shape) == 2)
        # A tile that two experts share is computed twice.
        return 2 * math.prod(widths) * (min(rows, expert_rows) + experts * _EXPERT_TILE)
    summed = re.search(r'lhs_contracting_dim\w*"?[=:][{\[]([\d,"]*)', x.attributes)
    if not summed:
        return 0.0
    return 2 * math.prod(x.results[0].shape) * math.prod(shapes[0][int(n)] for n in re.findall(r"\d+", summed[1]))
