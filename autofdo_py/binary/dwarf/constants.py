"""The DWARF tags, attributes and forms that the reader knows by name."""

from elftools.dwarf.enums import ENUM_DW_AT, ENUM_DW_FORM, ENUM_DW_TAG


def forms(*names: str) -> frozenset[int]:
    """Return the codes of forms, named without their prefix."""
    return frozenset(ENUM_DW_FORM[f"DW_FORM_{name}"] for name in names)


TAG_SUBPROGRAM = ENUM_DW_TAG["DW_TAG_subprogram"]
TAG_INLINED_SUBROUTINE = ENUM_DW_TAG["DW_TAG_inlined_subroutine"]
GROUPING_TAGS = frozenset(
    ENUM_DW_TAG[f"DW_TAG_{name}"]
    for name in ("namespace", "module", "lexical_block", "try_block", "catch_block")
)

AT_ABSTRACT_ORIGIN = ENUM_DW_AT["DW_AT_abstract_origin"]
AT_ADDR_BASE = ENUM_DW_AT["DW_AT_addr_base"]
AT_ARTIFICIAL = ENUM_DW_AT["DW_AT_artificial"]
AT_CALL_COLUMN = ENUM_DW_AT["DW_AT_call_column"]
AT_CALL_FILE = ENUM_DW_AT["DW_AT_call_file"]
AT_CALL_LINE = ENUM_DW_AT["DW_AT_call_line"]
AT_COMP_DIR = ENUM_DW_AT["DW_AT_comp_dir"]
AT_DECL_FILE = ENUM_DW_AT["DW_AT_decl_file"]
AT_DECL_LINE = ENUM_DW_AT["DW_AT_decl_line"]
AT_DISCRIMINATOR = ENUM_DW_AT["DW_AT_GNU_discriminator"]
AT_DWO_ID = ENUM_DW_AT["DW_AT_GNU_dwo_id"]
AT_DWO_NAME = ENUM_DW_AT["DW_AT_dwo_name"]
AT_ENTRY_PC = ENUM_DW_AT["DW_AT_entry_pc"]
AT_ENTRY_VIEW = ENUM_DW_AT["DW_AT_GNU_entry_view"]
AT_EXTERNAL = ENUM_DW_AT["DW_AT_external"]
AT_GNU_RANGES_BASE = ENUM_DW_AT["DW_AT_GNU_ranges_base"]
AT_HIGH_PC = ENUM_DW_AT["DW_AT_high_pc"]
AT_LINKAGE_NAME = ENUM_DW_AT["DW_AT_linkage_name"]
AT_LOW_PC = ENUM_DW_AT["DW_AT_low_pc"]
AT_NAME = ENUM_DW_AT["DW_AT_name"]
AT_PRODUCER = ENUM_DW_AT["DW_AT_producer"]
AT_RANGES = ENUM_DW_AT["DW_AT_ranges"]
AT_RNGLISTS_BASE = ENUM_DW_AT["DW_AT_rnglists_base"]
AT_SIBLING = ENUM_DW_AT["DW_AT_sibling"]
AT_STMT_LIST = ENUM_DW_AT["DW_AT_stmt_list"]
AT_STR_OFFSETS_BASE = ENUM_DW_AT["DW_AT_str_offsets_base"]
AT_TYPE = ENUM_DW_AT["DW_AT_type"]

USED_ATTRIBUTES = frozenset(
    code for name, code in list(globals().items()) if name.startswith("AT_")
)

SYNONYMS = {
    ENUM_DW_AT["DW_AT_MIPS_linkage_name"]: AT_LINKAGE_NAME,
    ENUM_DW_AT["DW_AT_GNU_addr_base"]: AT_ADDR_BASE,
    ENUM_DW_AT["DW_AT_GNU_dwo_name"]: AT_DWO_NAME,
    ENUM_DW_AT["DW_AT_specification"]: AT_ABSTRACT_ORIGIN,
}
"""Attributes that mean the same here as another."""

FORM_ADDR = ENUM_DW_FORM["DW_FORM_addr"]
FORM_IMPLICIT_CONST = ENUM_DW_FORM["DW_FORM_implicit_const"]
FORM_FLAG_PRESENT = ENUM_DW_FORM["DW_FORM_flag_present"]
FORM_LINE_STRP = ENUM_DW_FORM["DW_FORM_line_strp"]
FORM_REF_ADDR = ENUM_DW_FORM["DW_FORM_ref_addr"]
FORM_RNGLISTX = ENUM_DW_FORM["DW_FORM_rnglistx"]
FORM_STRING = ENUM_DW_FORM["DW_FORM_string"]
FORM_STRP = ENUM_DW_FORM["DW_FORM_strp"]

ADDRESS_INDEX_FORMS = forms("addrx", "addrx1", "addrx2", "addrx3", "addrx4", "GNU_addr_index")
ADDRESS_FORMS = ADDRESS_INDEX_FORMS | {FORM_ADDR}
STRING_INDEX_FORMS = forms("strx", "strx1", "strx2", "strx3", "strx4", "GNU_str_index")
SUPPLEMENT_STRING_FORMS = forms("GNU_strp_alt", "strp_sup")
LOCAL_REFERENCE_FORMS = forms("ref1", "ref2", "ref4", "ref8", "ref_udata")
SUPPLEMENT_REFERENCE_FORMS = forms("GNU_ref_alt", "ref_sup4", "ref_sup8")
