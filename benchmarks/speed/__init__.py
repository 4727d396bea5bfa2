"""How long conversions take and how much memory they need, beside create_gcov and llvm-profgen."""
