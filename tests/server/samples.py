"""Makes a sample of each kind of block, item or tool that an official client's types know."""

import collections.abc
import typing

import typing_extensions


def kinds(union):
    """The typed dicts in a union, or in a list of one."""
    if typing_extensions.is_typeddict(union):
        return [union]
    return [kind for member in typing.get_args(union) for kind in kinds(member)]


def field(kind, name):
    return typing_extensions.get_type_hints(kind)[name]


def sample(kind, choose, is_full, name="x", depth=0):
    """With only the required fields, or with all. `choose` picks from a union, and a text is its field's name."""
    origin, members = typing.get_origin(kind), typing.get_args(kind)
    if typing_extensions.is_typeddict(kind):
        hints = typing_extensions.get_type_hints(kind, include_extras=True)
        return {
            key: sample(field(kind, key), choose, is_full, key, depth + 1)
            for key, hint in hints.items()
            if typing.get_origin(hint) is typing_extensions.Required or (is_full and depth < 3)
        }
    if origin in (typing.Literal, typing_extensions.Literal):
        return choose(members)
    if origin is dict:
        return {}
    if origin in (list, collections.abc.Iterable, collections.abc.Sequence):
        return [sample(members[0], choose, is_full, name, depth)]
    if members:
        plain = [one for one in members if one is not type(None) and "IO" not in str(one) and "Path" not in str(one)]
        return sample(choose(plain or members), choose, is_full, name, depth)
    return {str: f"the_{name}", int: 1, float: 1.0, bool: False}.get(kind, {})
