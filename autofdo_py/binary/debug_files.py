"""Finds the other files that belong to a binary: its debug file, its code, its dwz supplement."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from autofdo_py.binary import debuginfod
from autofdo_py.binary.dwarf.encoding import read_uleb, skip_string, string_at
from autofdo_py.binary.elf import ElfFile
from autofdo_py.binary.errors import BinaryError, NoDebugInfoError, reading

SYSTEM_DEBUG_DIR = Path("/usr/lib/debug")
_PLACES_NAMED = 6


class _Search:
    """Tries places until a file `fits`, and remembers them for the message if none does."""

    def __init__(self, fits: Callable[[ElfFile], bool]) -> None:
        self._fits = fits
        self._tried: list[str] = []
        self._absent: list[str] = []

    def among(self, paths: Iterable[Path]) -> ElfFile | None:
        for path in dict.fromkeys(paths):
            if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises for a closed folder)
                self._absent.append(str(path))
            elif found := self._check(path, str(path)):
                return found
        return None

    def on_servers(self, build_id: bytes | None, kind: str) -> ElfFile | None:
        if not build_id or not debuginfod.servers():
            return None
        cached = debuginfod.cache_path(build_id, kind)
        if found := self.among([cached]):
            return found
        for server in debuginfod.servers():
            try:
                with debuginfod.download(server, build_id, kind) as download:
                    if self._check(download, debuginfod.display_name(server)):
                        return ElfFile(download.replace(cached))
            except debuginfod.DownloadError as error:
                self._tried.append(f"{debuginfod.display_name(server)} ({error})")
        return None

    def _check(self, path: Path, label: str) -> ElfFile | None:
        try:
            candidate = ElfFile(path)
            if self._fits(candidate):
                return candidate
            self._tried.append(f"{label} (does not match)")
        except BinaryError:
            self._tried.append(f"{label} (unreadable)")
        return None

    @property
    def report(self) -> str:
        places = self._tried + self._absent
        if len(places) > _PLACES_NAMED:
            places[_PLACES_NAMED:] = [f"and {len(places) - _PLACES_NAMED} more"]
        return f" (tried {', '.join(places)})" if places else ""


def find_debug_file(code: ElfFile, debug_dirs: list[Path]) -> ElfFile:
    """Return the separate debug file of a stripped binary."""
    search = _Search(lambda file: file.has_section(".debug_info") and _are_a_pair(code, file))
    roots = [*debug_dirs, SYSTEM_DEBUG_DIR]
    real_path = Path(os.path.realpath(code.path))
    paths = _by_build_id(roots, code.build_id, ".debug")
    if link := _debug_link(code):
        for folder in (Path(code.path).absolute().parent, real_path.parent):
            mirrors = [root.joinpath(*folder.parts[1:]) for root in roots]
            paths += [
                place / link[0] for place in (folder, folder / ".debug", *debug_dirs, *mirrors)
            ]
    paths += [folder / f"{real_path.name}.debug" for folder in (real_path.parent, *debug_dirs)]
    paths += [folder / real_path.name for folder in debug_dirs]
    others = [path for path in paths if Path(os.path.realpath(path)) != real_path]
    if found := search.among(others) or search.on_servers(code.build_id, "debuginfo"):
        return found
    raise NoDebugInfoError(
        f"{code.path} has no debug information, and no debug file was found{search.report}; "
        "build it with -g, name the directory of its debug file with --debug-dir, "
        "or set DEBUGINFOD_URLS"
    )


def find_code_file(debug: ElfFile, candidates: list[Path], debug_dirs: list[Path]) -> ElfFile:
    """Return the binary whose instructions a separate debug file describes."""
    search = _Search(lambda file: file.has_code and _are_a_pair(file, debug))
    own = Path(debug.path).absolute()
    names = [own.stem, own.name, *(path.name for path in candidates)]
    folders = [
        own.parent,
        *([own.parent.parent] if own.parent.name == ".debug" else []),
        *debug_dirs,
    ]
    paths = [*candidates, *(folder / name for folder in folders for name in names)]
    perf_cache = Path(os.environ.get("PERF_BUILDID_DIR") or os.path.expanduser("~/.debug"))  # noqa: PTH111
    paths += _by_build_id([perf_cache], debug.build_id, "/elf")
    paths += _by_build_id([*debug_dirs, SYSTEM_DEBUG_DIR], debug.build_id, "")
    others = [path for path in paths if path != own]
    if found := search.among(others) or search.on_servers(debug.build_id, "executable"):
        return found
    raise BinaryError(
        f"{debug.path} holds only debug information, and the binary with its instructions was not "
        f"found{search.report}; name that binary instead, with this file's directory "
        "as --debug-dir"
    )


def find_supplement(debug: ElfFile, debug_dirs: list[Path]) -> ElfFile:
    """Return the file into which `dwz -m` moved a part of this file's debug information."""
    with reading(debug.path, "link to a supplementary debug file"):
        if link := debug.section(".gnu_debugaltlink"):
            name, identity = string_at(link, 0), link[skip_string(link, 0)[1] :].tobytes()
        else:
            name, identity = _supplement_header(debug)

    def fits(file: ElfFile) -> bool:
        if file.has_section(".debug_sup"):
            with reading(file.path, "section .debug_sup"):
                return _supplement_header(file) == ("", identity)
        return file.build_id == identity

    search = _Search(fits)
    folders = [Path(os.path.realpath(debug.path)).parent, Path(debug.path).parent, *debug_dirs]
    tails = [name, name.removeprefix(f"{SYSTEM_DEBUG_DIR}/"), Path(name).name]
    paths = [folder / tail for tail in tails for folder in folders]
    paths += _by_build_id([*debug_dirs, SYSTEM_DEBUG_DIR], identity, ".debug")
    if found := search.among(paths) or search.on_servers(identity, "debuginfo"):
        return found
    raise NoDebugInfoError(
        f"{debug.path} keeps part of its debug information in {name}, which was not "
        f"found{search.report}; name its directory with --debug-dir"
    )


def _supplement_header(file: ElfFile) -> tuple[str, bytes]:
    """Return the file name and the checksum in DWARF 5's .debug_sup."""
    section = file.section(".debug_sup")
    size, start = read_uleb(section, skip_string(section, 3)[1])
    return string_at(section, 3), section[start : start + size].tobytes()


def _by_build_id(roots: list[Path], build_id: bytes | None, suffix: str) -> list[Path]:
    if not build_id:
        return []
    return [root / f".build-id/{build_id[:1].hex()}/{build_id[1:].hex()}{suffix}" for root in roots]


def _debug_link(code: ElfFile) -> tuple[str, int] | None:
    """Return the name and the checksum of the debug file that a binary names."""
    if link := code.section(".gnu_debuglink"):
        with reading(code.path, "debug link"):
            return string_at(link, 0), int.from_bytes(link[-4:], "little")
    return None


def _are_a_pair(code: ElfFile, debug: ElfFile) -> bool:
    # The build id outlives dwz and compression, which change the checksum.
    if code.build_id and debug.build_id:
        return code.build_id == debug.build_id
    link = _debug_link(code)
    return link is not None and link[1] == debug.crc32()
