"""From arithmetic to machine code: expression graphs, their derivatives, and LLVM.

Kernels are straight-line arithmetic, so they go to LLVM directly. That takes a fraction of a
second for a model, and lets one instruction serve several sites at once.
"""
