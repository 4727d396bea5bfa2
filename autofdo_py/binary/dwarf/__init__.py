"""The part of DWARF 2 to 5 that tells which source line and inlined call an address is."""
