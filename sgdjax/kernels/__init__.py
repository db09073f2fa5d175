"""Fused kernels. They are generated for each shape and compiled by LLVM, with no C compiler."""
