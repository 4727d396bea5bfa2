"""The formats that a conversion can be written in, and how their files are named."""

SUFFIXES = {"gcov": ".afdo", "llvm": ".prof", "folded": ".folded"}
