"""The C interface of SUNDIALS, as the ``sundials4py`` wheel exports it, for calling from Numba.

Functions are reached by symbol name, so compiled callers can be cached on disk.
"""

import ctypes
from functools import cache
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import llvmlite.binding as llvm
from numba import types

from pysbm.errors import SolverError

BDF, NORMAL, POLYNOMIAL = 2, 1, 2

# Result and arguments: p is a pointer, i an int, l a long and d a double.
_KINDS = {"p": types.int64, "i": types.int32, "l": types.int64, "d": types.float64, "-": types.void}
_SIGNATURES = {
    "SUNContext_Create": "iip",
    "SUNContext_ClearErrHandlers": "ip",
    "SUNContext_Free": "ip",
    "N_VNew_Serial": "plp",
    "N_VGetArrayPointer": "pp",
    "N_VDestroy": "-p",
    "SUNDenseMatrix": "pllp",
    "SUNDenseMatrix_Data": "pp",
    "SUNMatDestroy": "-p",
    "SUNLinSol_Dense": "pppp",
    "SUNLinSolFree": "ip",
    "CVodeCreate": "pip",
    "CVodeFree": "-p",
    "CVodeInit": "ippdp",
    "CVodeReInit": "ipdp",
    "CVodeSStolerances": "ipdd",
    "CVodeSetLinearSolver": "ippp",
    "CVodeSetJacFn": "ipp",
    "CVodeSetUserData": "ipp",
    "CVodeSetMaxNumSteps": "ipl",
    "CVodeSetMaxHnilWarns": "ipi",
    "CVodeSetStopTime": "ipd",
    "CVode": "ipdppi",
    "CVodeAdjInit": "ipli",
    "CVodeAdjReInit": "ip",
    "CVodeF": "ipdppip",
    "CVodeCreateB": "ipip",
    "CVodeInitB": "ipipdp",
    "CVodeReInitB": "ipidp",
    "CVodeSVtolerancesB": "ipidp",
    "CVodeSetLinearSolverB": "ipipp",
    "CVodeSetJacFnB": "ipip",
    "CVodeSetUserDataB": "ipip",
    "CVodeSetMaxNumStepsB": "ipil",
    "CVodeGetAdjCVodeBmem": "ppi",
    "CVodeQuadInitB": "ipipp",
    "CVodeQuadReInitB": "ipip",
    "CVodeQuadSVtolerancesB": "ipidp",
    "CVodeSetQuadErrConB": "ipii",
    "CVodeB": "ipdi",
    "CVodeGetB": "ipipp",
    "CVodeGetQuadB": "ipipp",
}


def __getattr__(name: str) -> Any:
    if name not in _SIGNATURES:
        raise AttributeError(name)
    result, *arguments = (_KINDS[kind] for kind in _SIGNATURES[name])
    return types.ExternalFunction(f"pysbm_{name}", result(*arguments))


@cache
def require() -> None:
    spec = find_spec("sundials4py")
    # Opened privately: sunode brings another SUNDIALS with the same names.
    library = ctypes.CDLL(spec.origin) if spec and spec.origin else SimpleNamespace()
    if not all(hasattr(library, name) for name in _SIGNATURES):
        raise SolverError(
            'solver="cvodes" needs the C interface of the sundials4py package, which only its '
            'wheels for macOS and x86-64 Linux have. Use "auto", or "scipy" for a second opinion.'
        )
    for name in _SIGNATURES:
        llvm.add_symbol(f"pysbm_{name}", ctypes.cast(getattr(library, name), ctypes.c_void_p).value)
