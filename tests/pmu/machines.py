"""sysfs trees modelled on machines with each kind of PMU."""

from pmu import Machine

SPE_FILES = {
    "caps/min_interval": 1024,
    "format/ts_enable": "config:0",
    "format/pa_enable": "config:1",
    "format/jitter": "config:16",
    "format/branch_filter": "config:32",
    "format/load_filter": "config:33",
    "format/store_filter": "config:34",
    "format/event_filter": "config1:0-63",
    "format/min_latency": "config2:0-11",
}


INTEL_FILES = {
    "format/event": "config:0-7",
    "format/umask": "config:8-15",
    "format/inv": "config:23",
    "events/instructions": "event=0xc0",
    "events/cpu-cycles": "event=0x3c",
}
PEBS_FILES = {"caps/max_precise": 3, "events/mem-stores": "event=0xd0,umask=0x82"}
ARM_FILES = {"format/event": "config:0-15", "events/inst_retired": "event=0x0008"}
APPLE_FILES = {"format/event": "config:0-7", "events/cycles": "event=0x0002"}


def intel(model, depth=32, **files):
    return {"type": 4, "caps/pmu_name": model, "caps/branches": depth, **INTEL_FILES, **files}


def intel_hybrid(model):
    return {"cpu_core": intel(model, cpus="0-1"), "cpu_atom": intel(model, cpus="2-3", type=10)}


MODELS = {
    "virtual": ("x86_64", {}),
    "virtual with counters": ("x86_64", {"cpu": {"type": 4, "caps/pmu_name": "icelake"}}),
    "skylake": ("x86_64", {"cpu": intel("skylake"), "uncore_imc_0": {"type": 13, "cpumask": 0}}),
    "skylake with PEBS": ("x86_64", {"cpu": intel("skylake", **PEBS_FILES)}),
    "tremont": ("x86_64", {"cpu": intel("Tremont")}),
    "goldmont": ("x86_64", {"cpu": intel("goldmont")}),
    "alder lake n": ("x86_64", {"cpu": intel("gracemont")}),
    "sierra forest": ("x86_64", {"cpu": intel("crestmont")}),
    "clearwater forest": ("x86_64", {"cpu": intel("darkmont")}),
    "alder lake": ("x86_64", intel_hybrid("alderlake_hybrid")),
    "lunar lake": ("x86_64", intel_hybrid("lunarlake_hybrid")),
    "arrow lake s": ("x86_64", intel_hybrid("arrowlake_hybrid")),
    "panther lake": ("x86_64", intel_hybrid("pantherlake_hybrid")),
    "arrow lake": (
        "x86_64",
        {
            "cpu_core": intel("arrowlake_h_hybrid", cpus="0-1"),
            "cpu_atom": intel("arrowlake_h_hybrid", cpus="2", type=10),
            "cpu_lowpower": intel("arrowlake_h_hybrid", cpus="3", type=11),
        },
    ),
    "zen 2": ("x86_64", {"cpu": {"type": 4}, "ibs_op": {"type": 11}}),
    "zen 3": (
        "x86_64",
        {"cpu": {"type": 4, "caps/branches": 16, "events/branch-brs": "event=0xc4"}},
    ),
    "zen 4": ("x86_64", {"cpu": {"type": 4, "caps/branches": 16}}),
    "arm virtual": ("aarch64", {}),
    "neoverse n1": (
        "aarch64",
        {
            "armv8_pmuv3_0": {"type": 8, "cpus": "0-3", **ARM_FILES},
            "arm_spe_0": {"type": 9, "cpumask": "0-3", **SPE_FILES},
        },
    ),
    "neoverse v3": (
        "aarch64",
        {
            "armv8_pmuv3_0": {"type": 8, "cpus": "0-3", "caps/branches": 32},
            "arm_spe_0": {"type": 9, "cpumask": "0-3", **SPE_FILES},
        },
    ),
    "apple m1": (
        "aarch64",
        {
            "apple_icestorm_pmu": {"type": 8, "cpus": "0-1", **APPLE_FILES},
            "apple_firestorm_pmu": {"type": 9, "cpus": "2-3", **APPLE_FILES},
        },
    ),
    "big.LITTLE": (
        "aarch64",
        {
            "armv9_cortex_a520": {"type": 8, "cpus": "0-1", "caps/branches": 0},
            "armv9_cortex_a720": {"type": 10, "cpus": "2-3", "caps/branches": 0},
            "arm_spe_0": {"type": 9, "cpumask": "2-3", **SPE_FILES},
        },
    ),
}


def model(root, name, *, online="0-3", allowed=(0, 1, 2, 3), max_sample_rate=100_000, paranoid=2):
    """Write the tree of one of MODELS under `root`."""
    architecture, pmus = MODELS[name]
    files = {
        "sys/devices/system/cpu/online": online,
        "proc/sys/kernel/perf_event_max_sample_rate": max_sample_rate,
        "proc/sys/kernel/perf_event_paranoid": paranoid,
    }
    for pmu, contents in {"software": {"type": 1}, **pmus}.items():
        files |= {f"sys/bus/event_source/devices/{pmu}/{k}": v for k, v in contents.items()}
    for path, value in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(f"{value}\n")
    return Machine(root, architecture, frozenset(allowed))
