"""What a binary says about its code: ELF, debug information and instructions."""
