"""Branch records from real hardware, in a dump posted to the linux-perf-users list."""

NOT_TAKEN = bytes.fromhex(
    "b02c8cfd6cfdff0080 990200 980300 52c200 4a01 b1308cfd6cfdff0080000000000000 713603d8783f070000"
)
TAKEN = bytes.fromhex(
    "b0287afe6cfdff0080 990500 980600 520200 4a01 b1107afe6cfdff0080000000000000 71f351d8783f070000"
)
