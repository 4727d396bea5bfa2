"""How much of its gain a profile keeps when the source changes."""
