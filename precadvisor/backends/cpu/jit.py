"""Compiles LLVM IR into this process."""

import ctypes
import mmap
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import llvmlite.binding as llvm

LLVM_VERSION: int = llvm.llvm_version_info[0]
# Calls through it release the GIL.
_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)
_HUGE_PAGE = 2 << 20


def parse(ir: str, machine: Any) -> Any:
    """Parse and verify an LLVM module. Raise RuntimeError for IR that this LLVM does not accept."""
    module = llvm.parse_assembly(ir)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    return module


class Jit:
    """A JIT compiler whose code lives as long as it does. It runs no optimiser, so loops stay as written."""

    def __init__(self) -> None:
        """Initialise LLVM for this CPU, and create an empty MCJIT engine."""
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        llvm.initialize_native_asmparser()
        self._machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
        self._engine = llvm.create_mcjit_compiler(parse("", self._machine), self._machine)

    def add(self, ir: str) -> None:
        """Compile a module of IR."""
        self._engine.add_module(parse(ir, self._machine))
        self._engine.finalize_object()

    def address(self, symbol: str) -> int:
        """Return the address of a compiled function."""
        return int(self._engine.get_function_address(symbol))

    def function(self, symbol: str) -> Callable[[int, int, int], None]:
        """Return a compiled kernel as a Python callable."""
        return _SIGNATURE(self.address(symbol))


class Buffer:
    """Zeroed memory that starts on a page."""

    def __init__(self, size: int) -> None:
        """Map `size` bytes of anonymous memory, asking for huge pages if it is large enough."""
        if hasattr(mmap, "MAP_PRIVATE"):
            self.data = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)  # Shared memory gets no huge pages.
        else:
            self.data = mmap.mmap(-1, size)
        if size >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
            with suppress(OSError):
                self.data.madvise(mmap.MADV_HUGEPAGE)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.data))
