"""A caller needs no internal module, and gets the same care for a run as the command line."""

import inspect
import signal
import typing
from concurrent.futures import ThreadPoolExecutor

import pytest

import autofdo_py
from tests.support.tools import FIXTURES

PUBLIC = {name: getattr(autofdo_py, name) for name in autofdo_py.__all__}
OPAQUE = {"Program"}  # its parts are of no use to a caller


def classes_in(hint):
    yield from [hint] * inspect.isclass(hint)
    for part in hint if isinstance(hint, list) else typing.get_args(hint):
        yield from classes_in(part)


def given_by(public):
    """The types of a function's result, or of a class's fields, properties and results."""
    members = vars(public).items() if inspect.isclass(public) else [("", public)]
    functions = [getattr(each, "fget", each) for name, each in members if not name.startswith("_")]
    for function in filter(inspect.isfunction, functions):
        yield typing.get_type_hints(function, localns=PUBLIC).get("return")
    if inspect.isclass(public):
        yield from typing.get_type_hints(public, localns=PUBLIC).values()


def test_every_type_that_reaches_a_caller_is_exported():
    hints = [hint for name in PUBLIC.keys() - OPAQUE for hint in given_by(PUBLIC[name])]
    ours = {each for each in classes_in(hints) if each.__module__.startswith("autofdo_py.")}
    assert autofdo_py.Instance in ours
    assert ours <= set(PUBLIC.values())


@pytest.mark.parametrize(
    ("status", "old", "is_written"),
    [(0, True, True), (1, False, True), (1, True, False), (128 + signal.SIGSEGV, False, False)],
)
def test_a_failed_run_spares_the_output_and_keeps_its_samples(tmp_path, status, old, is_written):
    counts = autofdo_py.read_recordings([FIXTURES / "example/tally.data"])
    converter = autofdo_py.Converter([FIXTURES / "example/tally"], jobs=1)
    output, written = tmp_path / "app.afdo", []
    if old:
        autofdo_py.write_profiles(converter.convert(counts), output)
    outputs = autofdo_py.RunOutputs(converter, output, on_profiles=lambda _, w: written.extend(w))
    ran = autofdo_py.LiveRun(counts, status, source=None, cpu_seconds=0)
    with ThreadPoolExecutor(1) as thread:  # where no signal handler can be set
        error = thread.submit(outputs.write, ran).exception()
    saved = list(tmp_path.glob("*.counts"))
    assert (bool(written), output.exists()) == (is_written, is_written or old)
    if is_written:
        assert (error, saved) == (None, [])
    else:
        assert error.saved == saved
        assert autofdo_py.read_recordings(saved).samples == counts.samples
