"""Partial pytrees, penalties, sets with penalties, and terms that users write."""

import cvxpy as cp
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from gdjax import penalties, sets
from gdjax.penalties import L1, L2, ElasticNet, GroupL2
from gdjax.sets.compose import compose
from tests.sets.set_cases import CASES, SHAPE, Cube, distance, flat, jit, least

prox = jit(lambda term, x, step: term.prox(x, step))
TREE = {"a": jnp.array([3.0, -4]), "b": (jnp.array(3.0), jnp.array([-4.0]))}
PENALTIES = {
    "l1": (L1(0.7), lambda u: 0.7 * cp.sum(cp.abs(u))),
    "l2": (L2(0.4), lambda u: 0.4 * cp.sum_squares(u)),
    "net": (ElasticNet(0.7, 0.4), lambda u: 0.7 * cp.sum(cp.abs(u)) + 0.4 * cp.sum_squares(u)),
    "group": (GroupL2(1.5, axis=1), lambda u: 1.5 * cp.sum(cp.norm(u, axis=1))),
}


def entries(x):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(x)])


@pytest.mark.parametrize(
    ("within", "penalty"),
    [
        *((None, name) for name in PENALTIES),
        *((name, "net") for name in ("box", "non-negative", "simplex", "l1", "l2 rows", "affine")),
        ("box & l2", "l1"),
        ("nuclear", "l2"),
        ("non-negative", "group"),
        ("l2 rows", "group"),
    ],
)
def test_prox_value_and_conjugate_agree_with_cvxpy(within, penalty):
    rng = np.random.default_rng(2)
    x, steps = 2 * rng.normal(size=SHAPE), jnp.asarray(10 ** rng.uniform(-1, 0.5, SHAPE))
    penalty, formula = PENALTIES[penalty]
    constraints = CASES[within].constraints if within else lambda u: []
    term = compose(within and CASES[within].build(1.0), penalty, jnp.asarray(x))

    @jit
    def run(x):
        step = term.metric(steps)
        u = term.prox(x, step)
        return step, u, term.prox(x, 0.5), term.value(u), term.bounded and term.conjugate((x - u) / step, u)

    step, u, plain, value, conjugate = map(np.asarray, run(jnp.asarray(x)))
    for s, found in (step, u), (0.5, plain):
        expected, _ = least(lambda w, s=s: distance(w, x, s) + formula(w), constraints)
        assert_allclose(found, expected, atol=1e-4)
        assert np.all(found[np.abs(expected) < 1e-7] == 0), "zeros are exact"
    assert_allclose(value, formula(u).value, rtol=1e-5)
    if term.bounded:
        v = (x - u) / step
        assert_allclose(conjugate, -least(lambda w: formula(w) - flat(w) @ v.ravel(), constraints)[1], atol=1e-3)


@pytest.mark.parametrize(
    ("constraint", "penalty", "expected"),
    [
        ({"a": sets.NonNegative()}, None, [3, 0, 3, -4]),
        ({"b": sets.L2Ball(2.5)}, None, [3, -4, 1.5, -2]),
        ({"a": None, "b": (None, lambda v: v / 4)}, None, [3, -4, 3, -1]),
        ({"a": sets.Simplex()}, {"b": GroupL2(2.5, None)}, [1, 0, 1.5, -2]),
        ({"a": sets.NonNegative()}, L1(1), [2, 0, 2, -3]),
        (sets.Simplex(3), {"b": L2(0.5)}, [2, 0, 1, 0]),
        (sets.Box(lower={"a": -1}), {"b": L2(0.5)}, [3, -1, 1.5, -2]),
        (sets.Halfspace({"a": [1, 0], "b": (1, None)}, 0), None, [0, -4, 0, -4]),
    ],
)
def test_partial_pytrees(constraint, penalty, expected):
    term = compose(constraint, penalty, TREE)
    assert_allclose(entries(prox(term, TREE, 1.0)), expected, atol=1e-6)
    assert term.bounded == isinstance(constraint, sets.Simplex)


def test_nothing_composes_to_none():
    assert compose(None, None, TREE) is compose({"a": None}, {}, TREE) is None


def test_a_model_is_named_by_a_tree_like_it_or_by_a_dict():
    model = eqx.nn.Linear(2, 2, key=jax.random.key(0))
    like = jax.tree.map(lambda leaf: sets.Box(1, 2) if leaf.ndim == 2 else None, model)
    for constraint in like, {"weight": sets.Box(1, 2)}:
        u = prox(compose(constraint, None, model), model, 1.0)
        assert np.all(u.weight == 1) and np.all(u.bias == model.bias)


def test_users_terms_compile_once_and_stay_fresh(compilations):
    class Hinge(penalties.Penalty):
        def __init__(self, weight):
            self.weight = weight

        def value(self, x):
            return jnp.sum(self.weight * jnp.maximum(x, 0))

        def prox(self, x, step):
            return x - jnp.clip(x, 0, step * self.weight)

    x, held = {"a": TREE["a"], "b": TREE["a"], "c": TREE["a"]}, {}

    def run(number):
        held["cap"] = np.float32([number, number])
        constraint = {"a": lambda v: jnp.minimum(v, held["cap"]), "b": Cube(float(number))}
        term = compose(constraint, {"c": Hinge(held["cap"])}, x)
        assert not term.convex
        return entries(prox(term, x, 1.0))

    assert_allclose(run(1), [1, -4, 1, -1, 2, -4])
    with compilations() as seen:
        assert_allclose(run(2), [2, -4, 2, -2, 1, -4])
    assert not seen


def test_new_numbers_in_built_in_terms_compile_nothing(compilations):
    def run(r):
        return prox(compose({"a": sets.Box(0, r), "b": sets.L1Ball(r)}, L1(r), TREE), TREE, 0.1)

    run(1)
    with compilations() as seen:
        run(np.float32(2.5))
    assert not seen


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sets.Box(1, 0), ValueError, "`lower` exceeds `upper`"),
        (lambda: sets.Box(np.nan), ValueError, "`lower` holds NaN"),
        (lambda: sets.L2Ball(-1), ValueError, "`radius`"),
        (lambda: sets.Simplex(-1), ValueError, "`total`"),
        (lambda: sets.Simplex(axis=0.5), TypeError, "`axis`"),
        (lambda: L1(-1), ValueError, "`weight`"),
        (lambda: sets.Simplex() & L1(1), TypeError, "Pass a penalty as `penalty`"),
        (lambda: sets.Simplex(axis=1).project([1, 2]), ValueError, "`axis`=1"),
        (lambda: sets.Box([0, 0, 0]).project([1, 2]), ValueError, r"`lower` has shape \(3,\)"),
        (lambda: sets.Box(0, 1).project([1j]), ValueError, "real x"),
        (lambda: sets.Affine([[1, 1, 1]], [1]).project([1, 2]), ValueError, "each of the 2 entries"),
        (lambda: sets.Polyhedron(np.eye(2), [1, 2, 3]).project([1, 2]), ValueError, "`h` has shape"),
        (lambda: sets.PSDCone().project([1, 2]), ValueError, "square"),
        (lambda: compose({"c": sets.Box(0, 1)}, None, TREE), ValueError, r"constraint\['c'\]` names a part"),
        (lambda: compose(sets.NonNegative, None, TREE), TypeError, "call it"),
        (lambda: compose((0, 1), None, TREE["a"]), ValueError, "one array"),
        (lambda: compose(L1(1), None, TREE), TypeError, "Pass it as `penalty`"),
        (lambda: compose(None, 0.1, TREE), TypeError, "must be a penalty"),
        (lambda: compose(jnp.sum, None, TREE["a"]), ValueError, "a point like x"),
        (lambda: compose(lambda v: v > 0, None, TREE["a"]), TypeError, "booleans"),
        (lambda: compose(sets.L2Ball(1, center=1), L1(1), TREE), ValueError, "not known exactly"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()
