"""Make one proximal term of a `constraint` and a `penalty`, each of which may be a partial pytree."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gdjax._core import checks, tree
from gdjax._core.node import static
from gdjax._core.prox import Prox
from gdjax._core.tree import PyTree
from gdjax.penalties import ElasticNet, Penalty
from gdjax.sets import custom, layout
from gdjax.sets.base import Set
from gdjax.sets.penalised import penalise


class Span(NamedTuple):
    """A subtree of x, as a run of its leaves."""

    start: int
    structure: Any

    @property
    def leaves(self) -> range:
        return range(self.start, self.start + self.structure.num_leaves)

    def of(self, x: PyTree) -> PyTree:
        return self.structure.unflatten(jax.tree.leaves(x)[self.start : self.leaves.stop])

    def put(self, x: PyTree, part: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten(x)
        leaves[self.start : self.leaves.stop] = jax.tree.leaves(part)
        return jax.tree.unflatten(structure, leaves)


class Parts(Prox):
    """Terms on disjoint subtrees of x. The other leaves are free."""

    terms: tuple[Prox, ...]
    spans: tuple[Span, ...] = static()
    free: tuple[int, ...] = static()

    def _update(self, x: PyTree, fn: Callable[[Prox, Span], PyTree]) -> PyTree:
        for term, span in zip(self.terms, self.spans, strict=True):
            x = span.put(x, fn(term, span))
        return x

    def prox(self, x: PyTree, step: Any) -> PyTree:
        return self._update(x, lambda term, at: term.prox(at.of(x), step if layout.is_scalar(step) else at.of(step)))

    def metric(self, step: PyTree) -> PyTree:
        return self._update(step, lambda term, at: term.metric(at.of(step)))

    def value(self, x: PyTree) -> Array:
        values = [term.value(at.of(x)) for term, at in zip(self.terms, self.spans, strict=True)]
        return functools.reduce(jnp.add, values).astype(tree.real_dtype(x))

    def conjugate(self, v: PyTree, x: PyTree) -> Array:
        values = [term.conjugate(at.of(v), at.of(x)) for term, at in zip(self.terms, self.spans, strict=True)]
        values += [jnp.where(jnp.all(jax.tree.leaves(v)[i] == 0), 0, jnp.inf) for i in self.free]
        return functools.reduce(jnp.add, values).astype(tree.real_dtype(x))

    @property
    def bounded(self) -> bool:
        return not self.free and all(term.bounded for term in self.terms)

    @property
    def convex(self) -> bool:
        return all(term.convex for term in self.terms)

    @property
    def separable(self) -> bool:
        return all(term.separable for term in self.terms)


def compose(constraint: Any, penalty: Any, x: PyTree) -> Prox | None:
    """The sum of the constraint and the penalty as one term on all of x, or None if there is neither."""
    if constraint is None and penalty is None:
        return None
    leaves, structure = jax.tree.flatten(x)
    sets, penalties = _terms("constraint", constraint, x), _terms("penalty", penalty, x)
    terms = {}
    for span, term in sets.items():
        on_leaf = [next((p for at, p in penalties.items() if i in at.leaves), None) for i in span.leaves]
        whole = span in penalties
        terms[span] = penalise(term, on_leaf, whole, span.of(x)) if any(on_leaf) else term
    taken = {i for span in sets for i in span.leaves}
    for span, term in penalties.items():
        if taken.isdisjoint(span.leaves):
            terms[span] = term
        elif isinstance(term, ElasticNet):  # a sum over entries, so it splits among the leaves
            terms.update({Span(i, jax.tree.structure(0)): term for i in span.leaves if i not in taken})
    if list(terms) in ([], [Span(0, structure)]):
        return next(iter(terms.values()), None)
    covered = {i for span in terms for i in span.leaves}
    free = tuple(i for i, leaf in enumerate(leaves) if i not in covered and leaf.size)
    return Parts(tuple(terms.values()), tuple(terms), free)


def _terms(argument: str, spec: Any, x: PyTree) -> dict[Span, Prox]:
    terms = {}
    for name, term, part, start in layout.place(argument, spec, x, _is_term):
        if argument == "penalty" and (not isinstance(term, Prox) or isinstance(term, Set)):
            raise TypeError(
                f"`{name}` must be a penalty, such as penalties.L1(0.1), but got {checks.describe(term)}. "
                "Pass a set as `constraint`, and add a smooth function to f."
            )
        if argument == "constraint" and (isinstance(term, Penalty | type) or not _is_term(term)):
            raise TypeError(
                f"`{name}` must be a set, such as sets.Box(0, 1), or a projection function, but got "
                f"{checks.describe(term)}." + " Pass it as `penalty`." * isinstance(term, Penalty)
            )
        if tree.size(part):
            terms[Span(start, jax.tree.structure(part))] = custom.prepare(name, term, part)
    return terms


def _is_term(node: Any) -> bool:
    """Models are callable too: one that holds only terms and None is a partial pytree, not a function."""
    if isinstance(node, Prox) or not callable(node):
        return isinstance(node, Prox)
    inside = jax.tree.leaves(node, is_leaf=lambda child: child is None or isinstance(child, Prox))
    is_model = inside and all(child is None or isinstance(child, Prox) or callable(child) for child in inside)
    return isinstance(node, jax.tree_util.Partial) or not is_model or inside[0] is node
