"""Compiles variants of the Triton kernels for a GPU that need not be there, into a folder."""

import itertools
import sys
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from rfkern._triton.probe import probe_kernel
from rfkern._triton.step import step_kernel
from rfkern.kernels.conformance import EVERYTHING
from rfkern.kernels.triton import WARPS, ProbeVariant, Variant
from rfkern.plan import record

PLAIN = record.SOURCE | record.TIME
VARIANTS = {
    "euler": (record.uses(PLAIN, 1, 1), False, "fp32", ["row_table"]),
    "noise": (record.uses(PLAIN | record.NOISE, 1, 1), False, "bf16", ["row_table"]),
    "seeds": (record.uses(PLAIN | record.NOISE, 1, 1), True, "fp16", ["row_table"]),
    "rows": (record.uses(EVERYTHING, 8, 3), True, "fp32", []),
    "double": (record.uses(PLAIN | record.NOISE, 1, 1), False, "fp64", ["row_table"]),
    "immediate": (7, False, "fp32", ["table", "row_table", "planes", "seeds", "failure"]),
    "odd_shared": (record.uses(PLAIN | record.TARGET, 1, 1), False, "fp32", ["row_table"], 3),
    "odd_rows": (record.uses(PLAIN | record.NOISE, 1, 1), True, "fp32", [], 3),
}
PROBE_VARIANTS = {
    "signs": (False, 4096, "fp32", ["sums", "seeds", "draws"]),
    "dot": (False, 4096, "bf16", []),
    "short": (True, 64, "fp64", []),
    "odd": (False, 7, "fp16", ["seeds"]),
}


def compile_variant(architecture, needs, per_row, dtype, absent, width=64):
    state = "fp64" if dtype == "fp64" else "fp32"
    pointers = dict.fromkeys(["table", "planes", "times", "scales"], state)
    pointers |= dict.fromkeys(["source", "dest", "target"], dtype)
    pointers |= dict.fromkeys(["row_table", "seeds", "failure"], "i64")
    variant = Variant.choose(needs, 8, width, per_row, shared=width != 64)
    return compile_kernel(step_kernel, architecture, variant, pointers, absent)


def compile_probe_variant(architecture, gaussian, width, dtype, absent):
    pointers = {"values": dtype, "sums": "fp64" if dtype == "fp64" else "fp32"}
    pointers |= dict.fromkeys(["seeds", "draws"], "i64")
    variant = ProbeVariant.choose(gaussian, width)
    return compile_kernel(probe_kernel, architecture, variant, pointers, absent)


def compile_kernel(kernel, architecture, variant, pointers, absent):
    constants = dict(zip(kernel.arg_names[-len(variant) :], variant, strict=True))
    constants |= dict.fromkeys(absent)
    signature, attributes = {}, {}
    for index, parameter in enumerate(kernel.params):
        name = parameter.name
        if name in constants:
            signature[name] = "constexpr"
        elif name in pointers:
            signature[name] = "*" + pointers[name]
            attributes[(index,)] = [["tt.divisibility", 16]]
        else:
            signature[name] = parameter.annotation
    source = ASTSource(kernel, signature, constants, attributes)
    return triton.compile(source, GPUTarget("cuda", architecture, 32), {"num_warps": WARPS})


if __name__ == "__main__":
    for architecture, name in itertools.product((80, 90), VARIANTS):
        kernel = compile_variant(architecture, *VARIANTS[name])
        Path(sys.argv[1], f"{name}-{architecture}.cubin").write_bytes(kernel.asm["cubin"])
    for name, arguments in PROBE_VARIANTS.items():
        kernel = compile_probe_variant(90, *arguments)
        Path(sys.argv[1], f"probe-{name}.cubin").write_bytes(kernel.asm["cubin"])
