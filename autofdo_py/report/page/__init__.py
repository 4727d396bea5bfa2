"""The report: one HTML file, which draws itself from the data inside it."""
