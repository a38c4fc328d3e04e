"""The inner loops as LLVM IR for the CPU at hand, and the memory layouts that they read."""
