"""The Triton kernel without a GPU. Triton chooses between compiling and interpreting when it is imported, so each is
run in a process of its own: on_triton.py interpret|compile. It prints its findings as JSON."""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from support.attention import LAYERS, kernel_error
from support.recurrence import RULES, delta_kernel_error
from tercet_explorer.engine.torch.kernels import cuda, delta_cuda


def interpret():
    errors = {}
    for name, layer in LAYERS.items():
        for programs in (1, 16):  # whole rows, and split ones
            cuda._BUSY_PROGRAMS = programs
            errors[f"{name}, {programs} programs"] = kernel_error(cuda.attend, layer, [1, 65, 130, 200])
    return errors | {name: delta_kernel_error(delta_cuda.step, rule) for name, rule in RULES.items()}


def build(kernel, element, constants, capability):
    """Returns the shared memory that it needs."""
    types = {"table": "*i32", "rows": "*i64", "positions": "*i64", "parts": "*fp32", "log_totals": "*fp32"}
    types |= {"states": "*fp32", "log_decays": "*fp32", "numbers": "*i64"}
    types |= {"scale": "fp32", "window": "i32"} | {name: "i32" for name in kernel.arg_names if "stride" in name}
    constants = {name: value for name, value in constants.items() if name in kernel.arg_names}
    signature = {name: "constexpr" if name in constants else types.get(name, element) for name in kernel.arg_names}
    aligned = {(place,): [["tt.divisibility", 16]] for place, kind in enumerate(signature.values()) if "*" in kind}
    built = triton.compile(ASTSource(kernel, signature, constants, aligned), target=GPUTarget("cuda", capability, 32))
    assert built.asm["cubin"]
    return built.metadata.shared


def compile_all():
    shared = {}
    cases = [("grouped heads", torch.bfloat16, "*bf16"), ("a window", torch.bfloat16, "*bf16")]
    for capability in (80, 89, 90):
        for name, dtype, element in [*cases, ("narrow heads", torch.float32, "*fp32")]:
            constants = cuda.constants(LAYERS[name], dtype, splits=4)
            for kernel in (cuda.attend_part, cuda.join_parts):
                shared[f"{kernel.__name__}, {name}, sm_{capability}"] = build(kernel, element, constants, capability)
    for name in ("a cap", "sinks"):
        shared[name] = build(cuda.attend_part, "*bf16", cuda.constants(LAYERS[name], torch.bfloat16, splits=4), 90)
    for capability in (80, 89, 90):
        constants = delta_cuda.constants(RULES["Qwen3.5's heads"])
        shared[f"the delta rule, sm_{capability}"] = build(delta_cuda.step_columns, "*bf16", constants, capability)
    return shared


if __name__ == "__main__":
    print(json.dumps(interpret() if sys.argv[1] == "interpret" else compile_all()))
