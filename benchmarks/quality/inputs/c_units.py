"""C translation units, separated by form feeds. They compile, but are not meant to run."""

from collections.abc import Sequence

from .prose import Prose

PRELUDE = """#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define BIT(n) (1u << ((n) & 31))
#define CHECK(condition, why) do { if (!(condition)) return report(why, __LINE__); } while (0)
typedef unsigned long size_t;
int report(const char *, ...);
"""
TYPES = ("int", "int", "unsigned", "long", "size_t", "short", "unsigned char")
OPERATORS = ("+", "+", "-", "*", "&", "|", "^", "<<", ">>")
COMPARISONS = ("==", "!=", "<", ">", "<=")


class _Unit:
    """A structure, some constants, and functions that use them and call each other."""

    def __init__(self, r: Prose, statements: Sequence[str]) -> None:
        self.r, self.statements = r, statements
        self.fields = self._names(10)
        self.constants = [name.upper() for name in self._names(20)]
        self.functions: list[str] = []
        self.variables: list[str] = []

    def text(self, functions: int) -> str:
        fields = "".join(f"    {self.r.choice(TYPES)} {name};\n" for name in self.fields)
        return (
            f"{PRELUDE}enum {{ {', '.join(self.constants)} }};\n"
            f"struct node {{\n{fields}    struct node *next;\n    int items[16];\n}};\n"
        ) + "".join(self._function() for _ in range(functions))

    def _names(self, count: int) -> list[str]:
        return [f"{self.r.word()}_{index}" for index in range(count)]

    def _function(self) -> str:
        r = self.r
        name = f"{r.words(2, 3, '_')}_f{len(self.functions)}"
        self.functions.append(name)
        self.variables = self._names(r.randint(2, 5))
        argument, *others = self.variables
        declarations = "".join(f"    {r.choice(TYPES)} {v} = {r.popular(99)};\n" for v in others)
        return (
            f"\n/* {r.sentence()} */\n{r.choice(('', 'static '))}"
            f"int {name}(struct node *self, int {argument})\n{{\n{declarations}"
            f"{self._block(1, r.popular(12))}    return {self._value(2)};\n}}\n"
        )

    def _block(self, depth: int, size: int) -> str:
        return "".join(f"{'    ' * depth}{self._statement(depth)}\n" for _ in range(size))

    def _statement(self, depth: int) -> str:
        r = self.r

        def body() -> str:
            return f"{{\n{self._block(depth + 1, r.popular(4))}{'    ' * depth}}}"

        match r.choice(self.statements) if depth < 4 else "assign":
            case "if":
                return f"if ({self._condition()}) {body()}" + r.choice(("", f" else {body()}"))
            case "for":
                return f"for (int i = 0; i < {self._value(1)}; i++) {body()}"
            case "while":
                return f"while ((self = self->next) && {self._condition()}) {body()}"
            case "switch":
                labels = r.sample(self.constants, r.randint(2, 5))
                cases = "".join(f"case {label}: {body()} break; " for label in labels)
                return f"switch ({self._place()}) {{ {cases}}}"
            case "check":
                return f'CHECK({self._condition()}, "{r.words(2, 6)}");'
            case "call":
                return f"{self._place()} = {r.choice(self.functions)}(self, {self._value(1)});"
            case _:
                return f"{self._place()} {r.choice(('=', '=', '+=', '|='))} {self._value(3)};"

    def _condition(self) -> str:
        r = self.r
        return r.choice((" && ", " || ")).join(
            f"{self._place()} {r.choice(COMPARISONS)} {self._value(1)}" for _ in range(r.popular(3))
        )

    def _place(self) -> str:
        r = self.r
        variable = r.choice(self.variables)
        field = f"self->{r.choice(self.fields)}"
        return r.choice((variable, variable, field, field, f"self->items[{variable}]"))

    def _value(self, depth: int) -> str:
        r = self.r
        if not depth or r.random() < 0.4:
            return r.choice((self._place(), self._place(), r.choice(self.constants), "1", "0x10"))
        left, right = self._value(depth - 1), self._value(depth - 1)
        binary = f"({left} {r.choice(OPERATORS)} {right})"
        return r.choice((*[binary] * 6, f"MIN({left}, {right})", f"BIT({left})"))


def protocols() -> str:
    """State machines that check what they are given."""
    r = Prose("protocols")
    statements = ("assign",) * 6 + ("if", "if", "check", "check", "call", "switch", "for")
    return "\f".join(_Unit(r, statements).text(r.randint(40, 90)) for _ in range(6))


def containers() -> str:
    """Loops over lists and arrays."""
    r = Prose("containers")
    statements = ("assign",) * 9 + ("if", "for", "call") * 3 + ("while", "check", "switch")
    return "\f".join(_Unit(r, statements).text(r.randint(30, 150)) for _ in range(8))
