"""Commands that stand in for the programs of google/autofdo, and take their flags."""
