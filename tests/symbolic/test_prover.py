"""Terms and the prover, against brute force."""

import itertools
import operator

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from symshape.symbolic import prover
from symshape.symbolic.evaluate import evaluate
from symshape.symbolic.terms import eq, maximum, minimum, ne, symbol, where

a, b, c = map(symbol, "abc")
VALUES = range(-3, 5)
POINTS = [dict(zip("abc", point)) for point in itertools.product(VALUES, repeat=3)]
BOX = frozenset(fact for s in (a, b, c) for fact in (s >= VALUES[0], s <= VALUES[-1]))

# Each operation on terms, and on Python's ints.
BINARY = [(f, f) for f in (operator.add, operator.sub, operator.mul)] + [
    (maximum, max),
    (minimum, min),
]
COMPARISONS = [(f, f) for f in (operator.le, operator.lt, operator.ge)]
COMPARISONS += [(eq, operator.eq), (ne, operator.ne)]


def applied(operation, *operands):
    """An expression is a term paired with a Python function of a point, which is its oracle."""
    on_terms, on_ints = operation
    return on_terms(*(t for t, _ in operands)), lambda p: on_ints(*(f(p) for _, f in operands))


def constant(n):
    return n, lambda point: n


leaves = st.sampled_from([(symbol(n), operator.itemgetter(n)) for n in "abc"])
divisions = st.sampled_from([(operator.floordiv,) * 2, (operator.mod,) * 2])
divisors = st.sampled_from([-4, -3, -1, 2, 3, 6]).map(constant)
positive = leaves.map(lambda x: applied((maximum, max), x, constant(1)))
choose = (lambda x, y, z: where(x < y, y, z), lambda x, y, z: y if x < y else z)
expressions = st.recursive(
    leaves | st.integers(-6, 6).map(constant),
    lambda inner: (
        st.builds(applied, st.sampled_from(BINARY), inner, inner)
        | st.builds(applied, divisions, inner, divisors | positive)
        | st.builds(applied, st.just(choose), inner, inner, inner)
    ),
    max_leaves=5,
)
conditions = st.builds(applied, st.sampled_from(COMPARISONS), expressions, expressions)


@seed(0)
@settings(max_examples=300, deadline=None, database=None)
@given(expressions)
def test_a_term_means_what_python_does(expression):
    term, oracle = expression
    for point in POINTS[::7]:
        assert evaluate(term, point.get) == oracle(point)


@seed(0)
@settings(max_examples=400, deadline=None, database=None)
@given(st.lists(conditions, max_size=3), conditions, expressions)
def test_the_prover_never_says_a_falsehood(given_facts, question, expression):
    facts = BOX | {term for term, _ in given_facts if not isinstance(term, bool)}
    points = [point for point in POINTS if all(holds(point) for _, holds in given_facts)]
    answer = prover.decide(question[0], facts)
    low, high = prover.bounds(expression[0], facts)
    simpler = prover.simplify(expression[0], facts)
    for point in points:
        assert answer in (None, question[1](point))
        assert low <= expression[1](point) <= high
        assert evaluate(simpler, point.get) == expression[1](point)


@pytest.mark.parametrize(
    ("facts", "claim"),
    [
        ([c <= a, eq(a + b, 12)], c + b <= 12),
        ([a <= b, b <= c], a <= c),
        ([a >= 0], a // 2 <= a),
        ([], (-a) % 4 >= 0),
        ([], a % -4 <= 0),
        ([], eq((6 * a) % 3, 0)),
        ([], eq(a // -3 * -3 + a % -3, a)),
        ([], eq(maximum(a, b) + minimum(a, b), a + b)),
        ([a >= 0], maximum(0, a - 1) <= a),
        ([a >= 1, b >= 0], a * b >= b),
        ([a >= 0, ne(a, 0)], a >= 1),
        ([eq(a % 2, 0)], ne(a, 3)),
    ],
    ids=str,
)
def test_what_the_prover_can_show(facts, claim):
    assert prover.decide(claim, frozenset(facts)) is True


def test_an_open_question_is_unknown():
    assert prover.decide(a < b, BOX) is None


def test_effort_is_bounded(monkeypatch):
    names = [symbol(f"n{i}") for i in range(24)]
    facts = frozenset(
        maximum(x, y) <= z % 7 + x // 3 for x, y, z in zip(names, names[1:], names[2:])
    )
    facts |= {ne(x, y) for x, y in zip(names, names[3:])}
    work, solve = [], prover.linear.supremum

    def counted(goal, rows):
        result = solve(goal, rows)
        work.append(result[1])
        return result

    monkeypatch.setattr(prover.linear, "supremum", counted)
    prover.upper_bound(sum(minimum(x, 5) for x in names), facts)
    assert 0 < sum(work) < 50_000


@pytest.mark.parametrize("unit", [2, 3, 7])
def test_a_size_that_is_padded_to_a_multiple_is_plainly_one(unit):
    def padded(size):
        return size + (unit - size % unit) % unit

    assert padded(a) % unit == 0
    assert (a + unit - a % unit) // unit == a // unit + 1
    for n, extra in itertools.product(range(-9, 9), (-8, -1, 0, 5)):
        term = (a - a % unit + extra) // unit
        assert evaluate(term, {"a": n}.get) == (n - n % unit + extra) // unit
    for point in POINTS[::7]:
        assert evaluate(padded(a - 2 * b), point.get) == padded(point["a"] - 2 * point["b"])


def test_a_quotient_of_a_quotient_is_one_quotient():
    assert ((a + 3) // 4 + 1) // 2 == (a + 7) // 8
    for inner, offset, outer in itertools.product((-2, 2, 3), (-4, -1, 0, 2), (-3, 2, 4)):
        term = ((a + 1) // inner + offset) // outer
        for n in range(-13, 14):
            assert evaluate(term, {"a": n}.get) == ((n + 1) // inner + offset) // outer
