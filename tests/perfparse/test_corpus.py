"""Public recordings from real hardware, against the values that perf gave for them."""

import io
import json
from dataclasses import asdict

from perfparse import summarize
from tests.support.tools import corpus


def manifest():
    files = json.loads(corpus("manifest.json").read_text())["files"]
    return [entry for entry in files if entry["kind"] == "recording"]


def test_counts_and_address_sums_match_the_manifest():
    expected, found = {}, {}
    for entry in manifest():
        summary = asdict(summarize(corpus(entry["file"])))
        assert summary["warnings"] == []
        for key, value in (entry["expected"] or entry["expected_after_conversion"]).items():
            if value is not None:
                expected[entry["file"], key] = int(value, 16) if isinstance(value, str) else value
                found[entry["file"], key] = summary[key]
    assert len({name for name, _ in found}) == 29
    assert found == expected


def test_every_sample_is_given_to_an_event():
    for entry in manifest():
        summary = summarize(io.BytesIO(corpus(entry["file"]).read_bytes()))
        assert sum(event.samples for event in summary.events) == summary.samples, entry["file"]
