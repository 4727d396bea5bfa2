"""What may be skipped, and what may not."""

import sys

import pytest

from tests.support import tools


def outcome_of_a_missing_recording():
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception)) as raised:
        tools.corpus("test.lbr")
    return raised.type


def test_ci_may_lack_the_corpus_but_not_a_part_of_it(tmp_path, monkeypatch):
    monkeypatch.setenv("CI", "true")
    monkeypatch.setattr(tools, "SHARED", tmp_path / "shared")
    assert outcome_of_a_missing_recording() is pytest.skip.Exception
    tools.SHARED.mkdir()
    assert outcome_of_a_missing_recording() is pytest.fail.Exception


def test_the_fast_tier_has_the_tests_that_start_no_process():
    done = tools.run(sys.executable, "-m", "pytest", "--fast", __file__, cwd=tools.ROOT)
    assert "1 passed, 1 skipped" in done.stdout
