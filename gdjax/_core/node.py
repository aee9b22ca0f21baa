"""The base of every method, rule, set and result: a frozen dataclass that is a pytree."""

import dataclasses
from typing import Any, Self, dataclass_transform

import jax


def static(**options: Any) -> Any:
    """A field that selects the compiled program, where other fields are data that it runs on."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static, dataclasses.field))
class Node:
    """Subclasses become frozen dataclasses whose fields are pytree leaves, unless marked `static`.

    `__post_init__` runs when a user builds one, and not when JAX rebuilds one, so it may check its input.
    """

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, eq=False)(cls)
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        fixed = [field.name for field in fields if field.metadata.get("static")]
        data = [field.name for field in fields if field.name not in fixed]

        def flatten(node: Node) -> tuple[list[Any], tuple[Any, ...]]:
            get = vars(node).__getitem__
            return list(map(get, data)), tuple(map(get, fixed))

        def flatten_with_keys(node: Node) -> tuple[list[Any], tuple[Any, ...]]:
            children, constants = flatten(node)
            return list(zip(map(jax.tree_util.GetAttrKey, data), children, strict=True)), constants

        def unflatten(constants: Any, children: Any) -> Node:
            node = object.__new__(cls)
            vars(node).update(zip(fixed + data, (*constants, *children), strict=True))
            return node

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)

    def _set(self, **fields: Any) -> None:
        """Normalise fields, from `__post_init__`."""
        vars(self).update(fields)

    def replace(self, **fields: Any) -> Self:
        """A copy with other values in some fields, unchecked."""
        node = object.__new__(type(self))
        node._set(**{**vars(self), **fields})
        return node
