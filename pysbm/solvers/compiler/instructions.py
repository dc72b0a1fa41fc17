"""The text of one LLVM function, instruction by instruction, on vectors of any width."""

import re
import struct
from collections.abc import MutableMapping


def _bits(value: float) -> int:
    return int.from_bytes(struct.pack(">d", value))


class Instructions:
    """``inside`` masks loads and stores, where a vector reaches past the last layer."""

    def __init__(self, name: str, width: int) -> None:
        self._set_width(width)
        self.declarations = {"declare void @llvm.prefetch.p0(ptr, i32, i32, i32)"}
        self.lines = [
            f"define i64 @{name}",
            "(ptr noalias %work, ptr %frame, ptr %row, ptr %program, i64 %count)",
            # Or registers that spill to the stack would straddle its cache lines.
            "nounwind alignstack(64) {",
            "entry:",
        ]
        self.block, self.inside, self.count = "entry", "", 0
        self.masks: MutableMapping[str, str] = {}

    def _set_width(self, width: int) -> None:
        self.width = width
        self.real, self.whole, self.mask = map(self._vector, ("double", "i64", "i1"))
        self.suffix = "f64" if width == 1 else f"v{width}f64"

    def _open(self, label: str) -> None:
        self.block = label[1:]
        self.lines.append(f"{self.block}:")

    def _on_bits(self, op: str, bits: str) -> str:
        def with_number(instruction: str, number: int) -> str:
            return self._do(f"{instruction} {self.whole} {bits}, {self._splat('i64', str(number))}")

        if op == "into_exponent":
            return with_number("shl", 52)
        if op == "out_of_exponent":
            bits = with_number("lshr", 52)
            return with_number("or", _bits(2.0**52))
        # The bits of a double are nearly its logarithm, so shifting them takes a root.
        shifts = (4, 5, 7)  # rough_inverse_tenth_root: 1/16 + 1/32 + 1/128
        result = self._splat("i64", str(_bits(1.0) + sum(_bits(1.0) >> shift for shift in shifts)))
        for shift in shifts:
            result = self._do(f"sub {self.whole} {result}, {with_number('lshr', shift)}")
        return result

    def _with_avx512(self, op: str, x: str, other: str = "") -> str:
        """Two of these round ``x`` down to sixteenths; ``doubled`` rounds ``other`` down."""
        real, down, unmasked = self.real, 9, (f"{self.real} poison", "i8 -1", "i32 4")
        if op == "past_sixteenth":
            precision = f"i32 {4 << 4 | down}"
            return self._call(
                "x86.avx512.mask.reduce.pd.512", real, f"{real} {x}", precision, *unmasked
            )
        if op == "doubled":
            return self._call(
                "x86.avx512.mask.scalef.pd.512", real, f"{real} {x}", f"{real} {other}", *unmasked
            )
        # This sum leaves the number of sixteenths in the lowest bits.
        bias = f"{real} {self._constant(1.5 * 2**48)}"
        biased = self._call("x86.avx512.add.pd.512", real, f"{real} {x}", bias, f"i32 {down}")
        index = f"{self.whole} {self._do(f'bitcast {real} {biased} to {self.whole}')}"
        roots = [f"double 0x{_bits(2 ** (j / 16)):016x}" for j in range(16)]
        low, high = (f"{real} <{', '.join(half)}>" for half in (roots[:8], roots[8:]))
        return self._call("x86.avx512.vpermi2var.pd.512", real, low, index, high)

    def _mask(self, value: str) -> str:
        if value not in self.masks:
            self.masks[value] = self._do(f"fcmp une {self.real} {value}, {self._constant(0.0)}")
        return self.masks[value]

    def _select(self, mask: str, chosen: str, otherwise: str) -> str:
        return self._do(f"select {self.mask} {mask}, {self.real} {chosen}, {self.real} {otherwise}")

    def _fetch(self, address: str) -> None:
        self.lines.append(f"call void @llvm.prefetch.p0(ptr {address}, i32 0, i32 3, i32 1)")

    def _load(self, address: str) -> str:
        if not self.inside:
            return self._do(f"load {self.real}, ptr {address}, align 8")
        where = (f"ptr {address}", "i32 8", f"{self.mask} {self.inside}")
        return self._call(
            f"masked.load.{self.suffix}.p0", self.real, *where, f"{self.real} zeroinitializer"
        )

    def _store(self, value: str, address: str) -> None:
        if not self.inside:
            self.lines.append(f"store {self.real} {value}, ptr {address}, align 8")
        else:
            where = (f"ptr {address}", "i32 8", f"{self.mask} {self.inside}")
            self._call(f"masked.store.{self.suffix}.p0", "void", f"{self.real} {value}", *where)

    def _call(self, intrinsic: str, result: str, *arguments: str, flags: str = "") -> str:
        name = f"{result} @llvm.{intrinsic}"
        kinds = (re.split(r" (?![^<]*>)", argument)[0] for argument in arguments)
        self.declarations.add(f"declare {name}({', '.join(kinds)})")
        call = f"call {flags}{name}({', '.join(arguments)})"
        if result != "void":
            return self._do(call)
        self.lines.append(call)
        return ""

    def _broadcast(self, kind: str, value: str) -> str:
        vector = self._vector(kind)
        first = self._do(f"insertelement {vector} poison, {kind} {value}, i64 0")
        zeros = f"{self._vector('i32')} zeroinitializer"
        return self._do(f"shufflevector {vector} {first}, {vector} poison, {zeros}")

    def _constant(self, value: float) -> str:
        return self._splat("double", f"0x{_bits(value):016x}")

    def _splat(self, kind: str, value: str) -> str:
        return value if self.width == 1 else f"splat ({kind} {value})"

    def _vector(self, kind: str) -> str:
        return kind if self.width == 1 else f"<{self.width} x {kind}>"

    def _fresh(self) -> str:
        self.count += 1
        return f"%v{self.count}"

    def _do(self, instruction: str) -> str:
        name = self._fresh()
        self.lines.append(f"{name} = {instruction}")
        return name
