"""Events that the user names, and whole machines, on modelled sysfs trees."""

import errno
import re

import pytest

from autofdo_py.report.doctor import check_sources
from pmu import FROM_EXEC, NOT_STARTED, PmuError, Rate, open_machine_sampler, open_sampler
from tests.pmu.kernel import refuse
from tests.pmu.machines import model
from tests.support.tools import ROOT


@pytest.mark.parametrize(
    ("name", "choice", "event", "source", "codes"),
    [
        ("skylake", "auto", "instructions", "lbr", [(4, 0xC0)]),
        ("skylake", "cycles", "event=0xc4,umask=32,inv", "cycles", [(4, 0x8020C4)]),
        ("skylake", "auto", "task-clock:u", "timer", [(1, 1)]),
        ("alder lake", "auto", "cycles", "lbr", [(10, 0x3C), (4, 0x3C)]),
        ("zen 4", "lbr", "rc2", "lbr", [(4, 0xC2)]),
        ("neoverse n1", "auto", "instructions", "cycles", [(8, 0x08)]),
    ],
)
def test_a_named_event_replaces_only_the_trigger(
    tmp_path, kernel, name, choice, event, source, codes
):
    with open_sampler(1, FROM_EXEC, choice, Rate(), model(tmp_path, name), event=event) as sampler:
        attrs = [each.attr for each in sampler.events]
    assert (sampler.source.name, [(a.type, a.config) for a in attrs]) == (source, codes)
    assert all(bool(attr.branch_sample_type) == (source == "lbr") for attr in attrs)


@pytest.mark.parametrize(
    ("name", "choice", "event", "words"),
    [
        ("virtual", "auto", "cycles", "no hardware counters; leave out --event"),
        ("skylake", "auto", "../type", "has no event"),
        ("skylake", "auto", "", "has no event"),
        ("skylake", "auto", "event=0x1c4", "too large"),
        ("skylake", "auto", "self=1", "no self setting"),
        ("skylake", "lbr", "cpu-clock", "cannot sample on"),
        ("neoverse n1", "spe", "instructions", "cannot sample on"),
    ],
)
def test_an_impossible_event_says_why(tmp_path, kernel, name, choice, event, words):
    machine = model(tmp_path, name)
    with (
        pytest.raises(PmuError, match=words),
        open_sampler(1, FROM_EXEC, choice, Rate(), machine, event=event),
    ):
        pass


def test_a_whole_machine_shares_its_budget_among_all_cpus(tmp_path, kernel):
    machine = model(tmp_path, "skylake", allowed=[0])
    with open_machine_sampler("auto", Rate(budget=1000), machine):
        opened = [
            (each.cpu, each.attr.sample_period, each.enables) for each in kernel.rings().values()
        ]
    assert opened == [(cpu, 250, 1) for cpu in range(4)]


def test_a_timer_on_whole_cpus_does_not_keep_step_with_the_tick(tmp_path, kernel):
    with open_machine_sampler("timer", Rate(1000), model(tmp_path, "virtual")):
        periods = {event.attr.sample_period for event in kernel.rings().values()}
    (drift_ns_per_second,) = (1000 * (period - 1_000_000) for period in periods)
    assert 1_000_000 < drift_ns_per_second < 5_000_000


def test_a_whole_machine_needs_a_lower_paranoid_level(tmp_path, kernel):
    kernel.check = lambda attr: refuse(errno.EACCES)
    machine = model(tmp_path, "virtual")
    with pytest.raises(PmuError, match="paranoid=0"), open_machine_sampler("auto", Rate(), machine):
        pass


def debian_allows(level, capabilities, whole_machine):
    """perf_event_open with Debian's patch: perf_paranoid_any, then perf_allow_cpu."""
    if "CAP_SYS_ADMIN" in capabilities:
        return True
    return level <= 2 and (not whole_machine or level <= 0 or "CAP_PERFMON" in capabilities)


@pytest.mark.parametrize(("level", "whole_machine"), [(2, True), (3, False), (3, True), (4, True)])
def test_every_remedy_for_a_refusal_works_on_debian(tmp_path, kernel, level, whole_machine):
    kernel.check = lambda attr: refuse(errno.EACCES)
    machine, pid = model(tmp_path, "virtual", paranoid=level), -1 if whole_machine else 0
    with pytest.raises(PmuError) as caught, open_sampler(pid, NOT_STARTED, "auto", Rate(), machine):
        pass
    for remedy in caught.value.remedy.split(", or "):
        [new_level] = map(int, re.findall(r"paranoid=(\d)", remedy) or [level])
        assert debian_allows(new_level, re.findall(r"CAP_\w+", remedy), whole_machine), remedy
        assert level == 2 or new_level >= 2, "2 is enough"


@pytest.mark.parametrize("setting", ["AmbientCapabilities", "CapabilityBoundingSet"])
def test_the_unit_may_sample_at_debians_default_level(setting):
    unit = (ROOT / "packaging/autofdo-py.service").read_text()
    capabilities = " ".join(re.findall(rf"(?m)^{setting}=(.*)", unit)).split()
    assert debian_allows(3, capabilities, whole_machine=True)


def test_added_tasks_write_to_the_rings_and_only_their_spe_events_run(tmp_path, kernel):
    with open_sampler(0, NOT_STARTED, "spe", Rate(), model(tmp_path, "neoverse n1")) as sampler:
        holders = set(kernel.events)
        sampler.retire_events()
        sampler.add_task(7)
        sampler.drain()
        added = [event for fd, event in kernel.events.items() if fd not in holders]
        assert [event.output for event in added] == [*kernel.rings().values()] * 2
        assert [event.enables for event in added] == [1] * 4 + [0] * 4
        assert not any(kernel.events[fd].enables for fd in holders)


def test_doctor_marks_the_default_and_fails_only_without_any_source(tmp_path, kernel):
    found = check_sources(model(tmp_path / "arm", "neoverse n1"))
    assert [each.verdict for each in found] == ["no", "no", "ok", "ok", "ok"]
    assert ["default" in each.fact for each in found] == [False, False, True, False, False]
    kernel.check = lambda attr: refuse(errno.EACCES)
    *_, last = check_sources(model(tmp_path / "closed", "skylake", paranoid=4))
    assert last.verdict == "problem"
    assert "kernel.perf_event_paranoid=2" in last.remedy
