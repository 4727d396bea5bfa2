"""The source-level profile: its tree, and building it from executions and DWARF."""
