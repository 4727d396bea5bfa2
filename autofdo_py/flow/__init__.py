"""From the address counts of one module to how often each instruction ran."""
