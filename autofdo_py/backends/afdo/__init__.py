"""The AutoFDO format, which GCC reads with `-fauto-profile`."""
