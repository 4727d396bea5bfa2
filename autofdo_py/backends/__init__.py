"""Writing a measured profile for one kind of reader."""
