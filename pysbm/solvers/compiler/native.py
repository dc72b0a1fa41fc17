"""Compiling LLVM text for this processor, with a cache on disk.

An entry is named by the hash of the very text that it was compiled from, so none can be stale.
"""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm
import platformdirs

from pysbm.atomic import atomic_write

_DIGEST_SIZE = hashlib.sha256().digest_size
# Machine code lives as long as its engine, and compiled samplers hold only its address.
_ENGINES: list[llvm.ExecutionEngine] = []


def cache_folder() -> Path:
    return Path(os.environ.get("PYSBM_CACHE_DIR") or platformdirs.user_cache_dir("pysbm"))


@cache
def _processor() -> tuple[str, str]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def widest_lanes() -> int:
    """How many runs to solve at once. Narrow processors still gain from overlapping four."""
    return 8 if "+avx512f" in _processor()[1] else 4


def _machine() -> llvm.TargetMachine:
    name, features = _processor()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    relocation = "static" if target.name.startswith("x86") else "default"
    return target.create_target_machine(name, features, opt=2, reloc=relocation, jit=True)


def load(text: str, names: Iterable[str]) -> dict[str, int]:
    """Return the address of each named function in the module."""
    identity = "\n".join([llvmlite.__version__, llvm.get_process_triple(), *_processor(), text])
    path = cache_folder() / "kernels" / hashlib.sha256(identity.encode()).hexdigest()
    code = _read(path)
    if code is None:
        module = llvm.parse_assembly(text)
        module.verify()
        code = _machine().emit_object(module)
        _write(path, code)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _ENGINES.append(engine)
    return {name: engine.get_function_address(name) for name in names}


def _read(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    digest, code = stored[:_DIGEST_SIZE], stored[_DIGEST_SIZE:]
    return code if hashlib.sha256(code).digest() == digest else None


def _write(path: Path, code: bytes) -> None:
    # A cache that cannot be written costs only time.
    with suppress(OSError), atomic_write(path) as temporary:
        temporary.write_bytes(hashlib.sha256(code).digest() + code)
