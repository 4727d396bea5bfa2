"""Memory profiles in files: the parts of our own section, LLVM's formats and LuaJIT's."""
