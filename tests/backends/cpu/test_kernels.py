"""Every kernel, as far as it can be checked without a CPU that runs it."""

import math
import platform
import re

import llvmlite.binding as llvm
import numpy as np
import pytest

from precadvisor.backends.cpu.bandwidth import memory_ir
from precadvisor.backends.cpu.check import CHECKED_PASSES, KernelCheck
from precadvisor.backends.cpu.jit import LLVM_VERSION, parse
from precadvisor.backends.cpu.kernels import all_kernels, kernels_for, memory_kernels_for, render
from precadvisor.catalog.cpu_names import find_cpu
from precadvisor.catalog.cpu_report import architecture_name
from precadvisor.core.devices import Cpu
from precadvisor.core.packing import unpack

TRIPLES = {
    "x86_64": ["x86_64-linux-gnu", "x86_64-apple-darwin", "x86_64-pc-windows-msvc-elf"],
    "aarch64": ["aarch64-linux-gnu", "arm64-apple-darwin"],
}
KERNELS = [
    pytest.param(architecture, kernel, id=f"{kernel.symbol} {kernel.instruction}")
    for architecture in TRIPLES
    for kernel in all_kernels(architecture)
    if kernel.least_llvm <= LLVM_VERSION
]
# llvmlite parses only its own architecture's inline assembly. The emulated tests run the other kernels.
COMPILABLE = [
    case
    for case in KERNELS
    for architecture, kernel in [case.values]
    if architecture == architecture_name(platform.machine())
    or not re.search(r"\basm\b", kernel.ir(architecture))
]
STACK_ACCESS = {"x86_64": r"\(%r[sb]p\)", "aarch64": r"\[sp\b"}


def machine_for(triple):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    return llvm.Target.from_triple(triple).create_target_machine()


def assembly(ir, triple):
    machine = machine_for(triple)
    return machine.emit_assembly(parse(ir, machine))


@pytest.mark.parametrize(("architecture", "kernel"), KERNELS)
def test_the_operations_are_those_that_are_checked(architecture, kernel):
    assert kernel.operations == 2 * kernel.chains * math.prod(loop[0] for loop in kernel.loops)


@pytest.mark.parametrize(("architecture", "kernel"), COMPILABLE)
def test_the_loop_holds_the_claimed_instructions(architecture, kernel):
    ir = kernel.ir(architecture)
    for triple in TRIPLES[architecture]:
        text = assembly(ir, triple)
        assert not re.search(r"__(extend|trunc|gnu_|chkstk)|\bfmaf?\b", text), "the JIT has no such helper"
        if kernel.native:
            loop = re.search(r"^(\.?LBB\d+_\d+):(.*?)\1\b", text, re.S | re.M)[2]
            assert not re.search(STACK_ACCESS[architecture], loop), "registers were spilled"
            for word in kernel.instruction.split():
                assert loop.count(word) >= kernel.chains


@pytest.mark.parametrize("name", ["Nehalem", "Haswell", "Zen 3", "Sapphire Rapids", "Cortex-A53"])
def test_the_memory_and_team_kernels_compile(name):
    cpu = find_cpu(name)
    team = render("team.ll", cpu.architecture)
    memory = memory_ir(memory_kernels_for(cpu), cpu.architecture)
    assert "assist" in assembly(team, TRIPLES[cpu.architecture][0])
    assert "sum_words" in assembly(memory, TRIPLES[cpu.architecture][0])


@pytest.mark.parametrize("precision", ["bf16", "int8", "fp16"])
def test_the_check_expects_what_amx_computes(precision):
    """A tile product as Intel defines it, with b's rows holding interleaved groups of four bytes."""
    kernel = next(k for k in all_kernels("x86_64") if (k.precision, k.unit) == (precision, "matrix"))
    problem, group = KernelCheck(kernel), 4 if precision == "int8" else 2
    a0, a1, b0, b1 = (
        np.reshape(unpack(problem.input[at:], precision)[: 256 * group], (16, 16, group))
        for at in range(0, 4096, 1024)
    )
    starts = np.reshape(unpack(problem.input[4096:], kernel.sums)[:1024], (4, 16, 16))
    products = np.array([np.einsum("mkg,kng->mn", a, b) for b in (b0, b1) for a in (a0, a1)])
    dtype = np.int32 if precision == "int8" else np.float32
    assert problem.is_correct((starts + CHECKED_PASSES * products).astype(dtype).tobytes())
    assert not problem.is_correct((starts + (CHECKED_PASSES - 1) * products).astype(dtype).tobytes())


def test_each_cpu_gets_its_best_kernels():
    def chosen(name, llvm_version=LLVM_VERSION):
        return {kernel.symbol: kernel for kernel in kernels_for(find_cpu(name), llvm_version)}

    assert chosen("Sapphire Rapids")["fp16_vector"].instruction == "vfmadd231ph zmm"
    assert chosen("Sapphire Rapids")["bf16_matrix"].instruction == "tdpbf16ps"
    assert chosen("Alder Lake")["int8_vector"].instruction == "vpdpbusd ymm"
    assert not chosen("Zen 4")["fp16_vector"].native
    assert chosen("Carmel")["fp16_vector"].native
    assert "fp16_matrix" in chosen("Granite Rapids", 16).keys() - chosen("Granite Rapids", 15).keys()
    assert kernels_for(Cpu(name="?", architecture="riscv64"), LLVM_VERSION) == []
