"""A small compiler from Python expressions to machine code, through LLVM."""
