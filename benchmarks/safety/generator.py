"""Small random C and C++ programs, each a function of its seed.

They have no undefined behaviour: all arithmetic is unsigned, divisors and shifts are constants,
and an index is masked or is the counter of a loop that is shorter than the array. A program takes
its amount of work as its argument, and prints a checksum.
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

INSTRUCTIONS_PER_WORK = 1_000_000
"""Roughly what a program executes for each unit of its argument."""
ARRAY_LENGTH = 1024
STATEMENT_COST = 6
"""Costs are estimates of executed instructions. They only keep a program's parts in balance."""
COMPOUND_STATEMENTS = 7
"""In each part of a program; this bounds the time that GCC takes."""


@dataclass(frozen=True)
class Program:
    """One source file, whose only argument is its amount of work."""

    name: str
    """The name of the file."""
    text: str
    flags: tuple[str, ...] = ("-O2",)

    @property
    def driver(self) -> str:
        return "gcc" if self.name.endswith(".c") else "g++"


@dataclass(frozen=True)
class Code:
    """Statements that update the variable `x`, and the cost of running them once."""

    lines: list[str]
    cost: float


@dataclass(frozen=True)
class Callee:
    """What can be called with one `unsigned`, and returns one."""

    name: str
    cost: float


@dataclass(frozen=True)
class Scope:
    """Where a statement stands: what it may cost, and the loop counters that it can read."""

    budget: float
    counters: tuple[str, ...] = ()

    def part(self, share: float) -> "Scope":
        return replace(self, budget=self.budget * share)


def generate(seed: int) -> Program:
    """The program of this seed."""
    return _Generator(seed).program()


def _indent(lines: Sequence[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _one_line(lines: Sequence[str]) -> list[str]:
    return [" ".join(line.strip() for line in lines)]


class _Generator:
    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.random = random.Random(seed)
        self.is_cxx = self.chance(0.4)
        self.density = self.random.choice([0, 0.1, 0.1, 0.4])  # the chance that lines are joined
        self.definitions: list[str] = []
        self.functions: list[Callee] = []
        self.names = 0
        self.compounds_left = 0

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def name(self, stem: str) -> str:
        self.names += 1
        return f"{stem}{self.names}"

    def odd(self) -> str:
        return f"{self.random.randrange(3, 1 << self.random.choice([6, 16, 31]), 2)}u"

    def lay_out(self, lines: list[str]) -> list[str]:
        return _one_line(lines) if self.chance(self.density) else lines

    def braced(self, head: str, body: Sequence[str], tail: str = "") -> list[str]:
        return self.lay_out([f"{head} {{", *_indent(body), f"}}{tail}"])

    # Expressions have no side effects, so their order of evaluation does not matter.

    def operand(self, scope: Scope) -> str:
        index = self.random.choice(["x >> 9", *scope.counters, *scope.counters[-1:]])
        element = f"{self.random.choice('ab')}[({index}) % {ARRAY_LENGTH}]"
        return self.random.choice([element, element, f"(x >> {self.random.randint(1, 15)})"])

    def value(self, scope: Scope) -> str:
        first, second = self.operand(scope), self.operand(scope)
        divisor = self.random.choice([7, 10, 97, 1009])
        return self.random.choice(
            [
                f"{first} % {divisor}",
                f"{first} / {divisor} + {second}",
                f"{first} * {self.odd()}",
                f"({first} ^ {self.odd()})",
                f"({self.condition(scope)[0]} ? {first} / {divisor} : {second} + {self.odd()})",
            ]
        )

    def condition(self, scope: Scope) -> tuple[str, float]:
        """A condition, and about how often it holds."""
        modulus = self.random.choice([2, 2, 3, 5, 16, 97, 1000])
        subject = self.random.choice([self.operand(scope), "(x >> 11)", *scope.counters[-1:]])
        text, odds = self.random.choice(
            [
                (f"{subject} % {modulus} == 0", 1 / modulus),
                (f"{subject} % {modulus} != 1", 1 - 1 / modulus),
            ]
        )
        if self.chance(0.75):
            return text, odds
        other, other_odds = self.condition(scope)
        if self.chance(0.5):
            return f"({text} && {other})", odds * other_odds
        return f"({text} || {other})", 1 - (1 - odds) * (1 - other_odds)

    # Statements

    def statements(self, scope: Scope) -> Code:
        count = self.random.choice([1, 1, 2, 2, 3])
        parts = [self.statement(scope.part(1 / count)) for _ in range(count)]
        lines = [line for part in parts for line in part.lines]
        return Code(self.lay_out(lines), sum(part.cost for part in parts))

    def statement(self, scope: Scope) -> Code:
        if self.compounds_left <= 0 or scope.budget < STATEMENT_COST:
            return self.assignment(scope)
        self.compounds_left -= 1
        weights: dict[Callable[[Scope], Code], float] = {
            self.branch: 3,
            self.switch: 1,
            self.call: 3,
            self.indirect_call: 0.7,
            self.error_check: 0.5,
            self.macro_statement: 0.5,
        }
        if scope.budget > 5 * STATEMENT_COST:
            weights |= {self.loop: 10, self.vector_loop: 2}
        if self.is_cxx:
            weights |= {self.lambda_call: 1.5, self.construction: 1.5, self.virtual_call: 1.5}
        (make,) = self.random.choices(list(weights), list(weights.values()))
        return make(scope)

    def assignment(self, scope: Scope) -> Code:
        value = self.value(scope)
        forms = [
            f"x = x * 1664525u + {self.odd()};",
            f"x = x * {self.odd()} + {value};",
            f"x += {value} + {self.odd()};",
            f"x ^= {value} + {self.odd()};",
            f"b[(x >> 5) % {ARRAY_LENGTH}] += {value};",
            f"sink = x += {self.odd()};",
        ]
        return Code([self.random.choice(forms)], STATEMENT_COST)

    def controlled(self, head: str, body: Code) -> list[str]:
        """A `for` or an `if`, without braces where its body is one simple statement."""
        if len(body.lines) == 1 and body.lines[0].count(";") == 1 and "if" not in body.lines[0]:
            return self.lay_out([head, *_indent(body.lines)])
        return self.braced(head, body.lines)

    def trip_count(self, most: float) -> tuple[str, int]:
        """A bound that is constant, read from memory or made from data, and its mean."""
        choices = [n for n in (2, 3, 4, 8, 20, 64, 100, 256, 1000) if n <= max(most, 2)]
        trips = self.random.choice(choices[-5:])
        bounds = [f"{trips}", f"{trips}", f"{trips} * one", f"{trips // 2} + (x >> 7) % {trips}"]
        return self.random.choice(bounds), trips

    def loop(self, scope: Scope) -> Code:
        bound, trips = self.trip_count(scope.budget / (2 * STATEMENT_COST))
        counter = self.name("i")
        inner = Scope(scope.budget / trips, (*scope.counters, counter))
        return self.loop_around(self.statements(inner), counter, bound, trips)

    def loop_around(self, body: Code, i: str, bound: str, trips: int) -> Code:
        start = f"unsigned {i} = 0"
        if not bound.isdigit():
            limit = self.name("n")
            start, bound = f"{start}, {limit} = {bound}", limit
        if self.chance(0.1):
            body = replace(body, lines=[*body.lines, "if (never > x)", "  break;"])
        form = self.random.choice(["for", "for", "for", "while", "do"])
        if form == "for":
            lines = self.controlled(f"for ({start}; {i} < {bound}; {i}++)", body)
        elif form == "while":
            lines = [f"{start};", *self.braced(f"while ({i} < {bound})", [*body.lines, f"{i}++;"])]
        else:
            lines = [f"{start};", *self.braced("do", body.lines, f" while (++{i} < {bound});")]
        return Code(lines, trips * (body.cost + 3))

    def vector_loop(self, scope: Scope) -> Code:
        i = self.name("i")
        trips = max(n for n in (4, 16, 64, 250, ARRAY_LENGTH) if n <= scope.budget / 4)
        bound = self.random.choice([f"{trips}", f"{trips} * one"])
        forms = [
            f"b[{i}] += a[{i}] ^ x;",
            f"x += a[{i}] ^ (b[{i}] >> 3);",
            f"b[{i}] = a[{i}] > x >> 4 ? b[{i}] + 1 : a[{i}] - x;",
            f"x += a[{i}] % 1009 + b[{i}] / 7;",
        ]
        return self.loop_around(Code([self.random.choice(forms)], 1), i, bound, trips)

    def branch(self, scope: Scope) -> Code:
        condition, odds = self.condition(scope)
        # A rare arm may cost more, so that hot loops also lie behind rare conditions.
        then = self.statements(scope.part(min(1 / odds, 8)))
        if self.chance(0.5):
            return Code(self.controlled(f"if ({condition})", then), 4 + odds * then.cost)
        other = self.statements(scope)
        lines = [*self.controlled(f"if ({condition})", then), *self.controlled("else", other)]
        return Code(lines, 4 + odds * then.cost + (1 - odds) * other.cost)

    def error_check(self, scope: Scope) -> Code:
        """Code that never runs, beside code that does."""
        rest = self.statement(scope)
        check = self.lay_out(["if (never == 1)", '  printf("%u\\n", x);'])
        return Code([*check, *rest.lines], rest.cost + 3)

    def switch(self, scope: Scope) -> Code:
        count = self.random.choice([3, 6, 8])  # GCC makes a jump table from five cases up
        stride = self.random.choice([1, 1, 1, 37])
        arms = [
            (self.statement if self.chance(0.25) else self.assignment)(scope) for _ in range(count)
        ]
        lines = []
        for case, arm in enumerate(arms):
            label = f"case {case * stride}:" if case else "default:"
            lines += self.braced(label, [*arm.lines, *["break;"] * self.chance(0.85)])
        head = f"switch ({self.operand(scope)} % {count} * {stride})"
        return Code(self.braced(head, lines), 8 + sum(arm.cost for arm in arms) / count)

    def macro_statement(self, scope: Scope) -> Code:
        name, body = self.name("STEP"), self.statements(scope)
        self.define_macro(f"{name}()", self.braced("do", body.lines, " while (0)"))
        return Code([f"{name}();"], body.cost)

    def call(self, scope: Scope) -> Code:
        callee = self.callee(scope)
        forms = [
            [f"x = {callee.name}(x) + {self.odd()};"],
            [f"x += {callee.name}(x ^ {self.operand(scope)});"],
            [f"if ({self.condition(scope)[0]} || {callee.name}(x) % 4)", f"  x += {self.odd()};"],
        ]
        return Code(self.lay_out(self.random.choice(forms)), callee.cost + 4)

    def target_index(self, scope: Scope) -> str:
        """0 or 1: evenly, mostly the same, or always the same."""
        return self.random.choice(["(x >> 13) % 2", self.condition(scope)[0], "one"])

    def indirect_call(self, scope: Scope) -> Code:
        table, first, second = self.name("table"), self.callee(scope), self.callee(scope)
        self.definitions += [f"unsigned (*{table}[])(unsigned) = {{{first.name}, {second.name}}};"]
        line = f"x += {table}[{self.target_index(scope)}](x);"
        return Code([line], 8 + (first.cost + second.cost) / 2)

    def lambda_call(self, scope: Scope) -> Code:
        name, body = self.name("lambda"), self.statements(scope)
        lines = self.braced(f"auto {name} = [&](unsigned x)", [*body.lines, "return x;"], ";")
        use = self.random.choice([f"x += {name}(x);", f"x += apply({name}, x);"])
        return Code([*lines, use], body.cost + 4)

    def construction(self, scope: Scope) -> Code:
        name, body = self.name("Object"), self.statements(Scope(scope.budget))
        head = f"{self.inlining()}explicit {name}(unsigned x) : value(x)"
        members = [
            "unsigned value;",
            *self.braced(head, [*body.lines, "value += x;"]),
            *[f"~{name}() {{ sink = value; }}"] * self.chance(0.5),
        ]
        self.definitions += self.braced(f"struct {name}", members, ";")
        return Code([f"x = {name}(x).value + {self.odd()};"], body.cost + 5)

    def virtual_call(self, scope: Scope) -> Code:
        table, classes, cost = self.name("shapes"), [self.name("Shape") for _ in range(2)], 8.0
        for name in classes:
            body = self.statements(Scope(scope.budget))
            method = self.braced("unsigned step(unsigned x) override", [*body.lines, "return x;"])
            self.definitions += self.braced(f"struct {name} : Shape", method, f" the{name};")
            cost += body.cost / 2
        self.definitions += [f"Shape *{table}[] = {{&the{classes[0]}, &the{classes[1]}}};"]
        return Code([f"x += {table}[{self.target_index(scope)}]->step(x);"], cost)

    # Functions

    def inlining(self) -> str:
        attribute = self.random.choice(["", "", "noinline", "noinline", "noipa"])
        return attribute and f"__attribute__(({attribute})) "

    def specifiers(self) -> str:
        if self.chance(0.2):
            return "static inline "
        return self.inlining() + self.random.choice(["static ", ""])

    def function(self, head: str, body: Sequence[str]) -> list[str]:
        lines = [head, "{", *_indent([*body, "return x;"]), "}"]
        return _one_line(lines) if self.chance(0.1 + self.density) else lines

    def define_macro(self, head: str, lines: Sequence[str]) -> None:
        self.definitions.append(" \\\n  ".join([f"#define {head}", *lines]))

    def callee(self, scope: Scope) -> Callee:
        """A function that fits the budget: a new one, or one that already has a caller."""
        known = [each for each in self.functions if each.cost <= 2 * scope.budget]
        if known and self.chance(0.3):
            return self.random.choice(known)
        name, body = self.name("f"), self.statements(Scope(scope.budget))
        specifiers = self.specifiers()
        form = self.random.choice(["plain", "plain", "macro", *["template"] * 2 * self.is_cxx])
        if form == "plain":
            names = [name]
            self.definitions += self.function(
                f"{specifiers}unsigned {name}(unsigned x)", body.lines
            )
        elif form == "macro":
            names, macro = [name, self.name("f")], self.name("DEFINE")
            head = f"{specifiers}unsigned name(unsigned x)"
            self.define_macro(f"{macro}(name, K)", self.function(head, ["x += K;", *body.lines]))
            self.definitions += self.lay_out([f"{macro}({each}, {self.odd()})" for each in names])
        else:
            names = [f"{name}<{self.odd()}>" for _ in range(2)]
            head = f"template <unsigned K> {specifiers}unsigned {name}(unsigned x)"
            self.definitions += self.function(head, ["x += K;", *body.lines])
        self.functions += [Callee(each, body.cost + 3) for each in names]
        return self.functions[-1]

    def phase(self, share: float) -> list[str]:
        """A loop whose trip count follows `work`, behind up to three functions that run once."""
        self.compounds_left = self.random.randint(2, COMPOUND_STATEMENTS)
        counter = self.name("i")
        scope = Scope(self.random.choice([15, 100, 1000, 10_000, 100_000]), (counter,))
        body = self.statements(scope)
        trips = max(1, round(share * INSTRUCTIONS_PER_WORK / (body.cost + 3)))
        lines = self.loop_around(body, counter, f"work * {trips}", trips).lines
        for _ in range(self.random.choice([0, 1, 1, 2, 3])):
            name = self.name("phase")
            head = f"{self.specifiers()}unsigned {name}(unsigned x, unsigned work)"
            self.definitions += self.function(head, lines)
            lines = [f"x = {name}(x, work) + {self.odd()};"]
        return lines

    def program(self) -> Program:
        weights = [self.random.choice([1, 3, 10]) for _ in range(self.random.randint(1, 4))]
        phases = [line for weight in weights for line in self.phase(weight / sum(weights))]
        linkage = 'extern "C" ' * self.is_cxx
        lines = [
            # Headers would take longer to compile than the program.
            f"{linkage}int atoi(const char *);",
            f"{linkage}int printf(const char *, ...);",
            f"unsigned a[{ARRAY_LENGTH}], b[{ARRAY_LENGTH}], one = 1, never;",
            "volatile unsigned sink;",
            *(_CXX_PRELUDE if self.is_cxx else []),
            *self.definitions,
            "int main(int argc, char **argv)",
            "{",
            "  unsigned x = argc, work = atoi(argv[1]);",
            f"  for (unsigned i = 0; i < {ARRAY_LENGTH}; i++)",
            "    a[i] = b[i] = (x = x * 1664525u + 1013904223u) >> 4;",
            *_indent(phases),
            '  printf("%u\\n", x);',
            "  return 0;",
            "}",
        ]
        # Without RTTI, few programs need libstdc++, which is slow to load under QEMU.
        flags = ("-O3" if self.chance(0.3) else "-O2", *["-fno-rtti"] * self.is_cxx)
        name = f"seed-{self.seed}.{'cc' if self.is_cxx else 'c'}"
        return Program(name, "\n".join(lines) + "\n", flags)


_CXX_PRELUDE = [
    "struct Shape { virtual unsigned step(unsigned x) { return x; } };",
    "template <class F> __attribute__((noinline)) unsigned apply(F f, unsigned x)",
    "{",
    "  return f(x) + 1;",
    "}",
]
