"""Profile files that are made up on the spot."""

from autofdo_py.backends.afdo.profile_file import ProfileFile, encode_profile
from autofdo_py.backends.afdo.releases import DIALECTS
from autofdo_py.backends.afdo.sections import Metadata
from autofdo_py.profile.model import Function, SourceProfile

F, G = Function("f"), Function("g")
LINE = 1 << 16


def at(line, discriminator=0, column=0):
    """A position, from its line's offset in the function."""
    return column << 32 | (line & 0xFFFF) << 16 | discriminator


def ours(shop, functions, gcc=14, unit="executions", **more):
    profile = SourceProfile(functions, **more)
    file = ProfileFile(DIALECTS[gcc].file_version, profile, metadata=Metadata(gcc, unit, 1))
    return shop.save(encode_profile(file))


def theirs(shop, functions, version=2):
    return shop.save(encode_profile(ProfileFile(version, SourceProfile(functions))))
