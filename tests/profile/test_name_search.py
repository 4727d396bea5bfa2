import pytest

from autofdo_py.profile.name_search import FunctionNameError, resolve, short_name

PUSH_INT = "_ZNSt6vectorIiSaIiEE9push_backERKi"
PUSH_LONG = "_ZNSt6vectorIlSaIlEE9push_backERKl"
LESS = "_ZStltIiiEbRKSt4pairIT_T0_ES5_"
SIZE = "_ZNK3Box4sizeEv"
NAMES = [
    PUSH_INT,
    PUSH_LONG,
    LESS,
    SIZE,
    "size_of",
    "_ZN3BoxC2Ev",
    "_Z3maxIiET_S0_S0_",
    "_Z4growi",
    "_Z4growl",
]


@pytest.mark.parametrize(
    ("name", "short"),
    [
        ("main", "main"),
        (PUSH_INT, "std::vector::push_back"),
        (LESS, "std::operator<"),
        ("_ZlsIiEvR3BoxT_", "operator<<"),
        ("_ZNK3BoxclEi", "Box::operator()"),
        ("_ZNK3BoxptEv", "Box::operator->"),
        ("_ZNK3BoxcvbEv", "Box::operator bool"),
        ("_ZN3BoxnaEm", "Box::operator new[]"),
        ("_ZN3BoxD2Ev", "Box::~Box"),
        ("_Z4nameB5cxx11v", "name"),
        ("_Z12operator_ids", "operator_ids"),
        ("_ZN12_GLOBAL__N_14stepEi", "(anonymous namespace)::step"),
        ("_ZZNK3Box3runEvENKUliE_clEi", "Box::run::'lambda'::operator()"),
        ("__sort<int*, main()::<lambda(int, int)> >", "__sort"),
        ("_Z4growi.part.0", "grow"),
        ("</script>", "</script>"),
    ],
)
def test_short_names(name, short):
    assert short_name(name) == short


@pytest.mark.parametrize(
    ("wanted", "name"),
    [
        (SIZE, SIZE),
        ("Box::size() const", SIZE),
        ("Box::size()", SIZE),
        ("Box::size", SIZE),
        ("size", SIZE),
        ("operator<", LESS),
        ("std::vector<long, std::allocator<long> >::push_back", PUSH_LONG),
        ("push_back(int const&)", PUSH_INT),
        ("max<int>", "_Z3maxIiET_S0_S0_"),
        ("grow(long)", "_Z4growl"),
        ("Box", "_ZN3BoxC2Ev"),
        ("size_of.part.0", "size_of"),
    ],
)
def test_each_spelling_finds_the_function(wanted, name):
    assert resolve(wanted, NAMES) == name


def test_overloads_are_offered():
    with pytest.raises(FunctionNameError, match="2 functions are called push_back") as caught:
        resolve("push_back", NAMES)
    assert caught.value.candidates == [PUSH_INT, PUSH_LONG]


@pytest.mark.parametrize("wanted", ["push", "push_bakc"])
def test_a_near_miss_gets_a_suggestion(wanted):
    with pytest.raises(FunctionNameError, match=r"did you mean std::vector::push_back\?"):
        resolve(wanted, NAMES)
