"""Adding up and comparing profile files."""
