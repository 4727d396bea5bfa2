"""Where and with what to damage an ELF file."""

from elftools.elf.elffile import ELFFile
from hypothesis import strategies as st

from tests.binary.builds import section_span

REPLACEMENTS = st.binary(min_size=1, max_size=4) | st.sampled_from(
    [bytes(4), b"\xff" * 8, b"\x80" * 24]
)


def parsed_spans(path):
    """Return the byte ranges of the headers and of the sections that the reader parses."""
    with path.open("rb") as file:
        elf = ELFFile(file)
        names = [section.name for section in elf.iter_sections() if section["sh_size"]]
        headers = [range(0x300), range(elf["e_shoff"], path.stat().st_size)]
    parsed = (".debug_", ".symtab", ".note", ".rela", ".shstrtab")
    chosen = [name for name in names if name.startswith(parsed) and "_loc" not in name]
    return headers + [section_span(path, name) for name in chosen]
