"""Mutable Python state in one form: a box of slots, with a copy of what they held."""

from __future__ import annotations

import collections
import functools
import pickle
import random
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from types import CellType
from typing import Any, NamedTuple

import numpy as np

from symshape._compat.core import Argument

ABSENT: Any = type("Absent", (), {"__repr__": lambda _: "nothing"})()
_ORDER = "the order of its keys"
_BY_VALUE = (int, float, complex, str, bytes, frozenset, range, np.generic)


class Change(NamedTuple):
    box: Box
    key: Hashable
    old: Argument
    new: Argument

    def __str__(self) -> str:
        return self.box.name_of(self.key)


def is_same(old: object, new: object) -> bool:
    """Numbers and text are compared by value, tuples by their entries, and the rest by identity."""
    if old is new:
        return True
    if type(old) is not type(new):
        return False
    if isinstance(old, tuple) and isinstance(new, tuple):
        return len(old) == len(new) and all(map(is_same, old, new))
    if type(old) is float:
        return repr(old) == repr(new)  # which tells the zeros apart, and equates NaNs
    return issubclass(type(old), _BY_VALUE) and bool(old == new)


class Box:
    """``owner`` is the object whose identity says that two boxes are the same."""

    views: tuple[Collection[object], ...] = ()  # live, and unchanged for as long as the box is

    def __init__(self, owner: Any, name: str) -> None:
        self.owner, self.name = owner, name
        self.was = self.read()

    def read(self) -> dict[Hashable, Argument]:
        raise NotImplementedError

    def write(self, key: Any, value: Argument) -> None:
        raise NotImplementedError

    def name_of(self, key: Hashable) -> str:
        return f"{self.name}[{key!r}]" if type(key) in (str, int) else f"an entry of {self.name}"

    def changes(self) -> Iterator[Change]:
        """What was removed comes last, from the end, so a list can be written in this order."""
        now = self.read()
        for key, new in now.items():
            if not is_same(old := self.was.get(key, ABSENT), new):
                yield Change(self, key, old, new)
        for key in reversed(self.was):
            if key not in now:
                yield Change(self, key, self.was[key], ABSENT)
        if now.keys() == self.was.keys() and not is_same(tuple(self.was), tuple(now)):
            yield Change(self, _ORDER, tuple(self.was), tuple(now))

    def restore(self) -> None:
        for _, key, old, _ in list(self.changes()):
            self.write(key, old)


class Entries(Box):
    def __init__(self, owner: dict[Any, Any], name: str) -> None:
        self.kind: Any = collections.OrderedDict
        self.kind = self.kind if isinstance(owner, self.kind) else dict  # past a subclass's hooks
        self.views = self.kind.keys(owner), self.kind.values(owner)
        super().__init__(owner, name)

    def read(self) -> dict[Hashable, Argument]:
        return dict(zip(*self.views))

    def write(self, key: Any, value: Argument) -> None:
        if key is _ORDER:
            for each in value:
                self.kind.__setitem__(self.owner, each, self.kind.pop(self.owner, each))
        elif value is ABSENT:
            self.kind.pop(self.owner, key, None)
        else:
            self.kind.__setitem__(self.owner, key, value)

    def restore(self) -> None:
        super().restore()
        super().restore()  # an entry that was put back came last


class Attributes(Entries):
    def name_of(self, key: Hashable) -> str:
        return f"{self.name}.{key}"


class Items(Box):
    def __init__(self, owner: list[Any], name: str) -> None:
        self.views = (owner,)
        super().__init__(owner, name)

    def read(self) -> dict[Hashable, Argument]:
        return dict(enumerate(self.owner))

    def write(self, key: int, value: Argument) -> None:
        self.owner[key : key + 1] = [] if value is ABSENT else [value]

    def restore(self) -> None:
        self.owner[:] = self.was.values()


class Single(Box):
    """One slot, behind a pair of functions."""

    def __init__(
        self,
        owner: object,
        key: str,
        name: str,
        get: Callable[[], Argument],
        put: Callable[[Argument], object],
    ) -> None:
        self.key, self.get, self.put = key, get, put
        super().__init__(owner, name)

    def read(self) -> dict[Hashable, Argument]:
        return {self.key: self.get()}

    def write(self, key: str, value: Argument) -> None:
        self.put(value)

    def name_of(self, key: Hashable) -> str:
        return self.name


def variable(space: dict[str, Argument], name: str) -> Single:
    def put(value: Argument) -> object:
        return space.pop(name) if value is ABSENT else space.update({name: value})

    return Single(space, name, name, functools.partial(space.get, name, ABSENT), put)


def attribute(owner: object, key: str, name: str, space: Mapping[str, Any] | None = None) -> Single:
    """One that is in no dictionary of an instance. ``space`` is that of a class."""
    kind: Any = type if isinstance(owner, type) else object

    def put(value: Argument) -> None:
        kind.__delattr__(owner, key) if value is ABSENT else kind.__setattr__(owner, key, value)

    get = functools.partial(getattr, owner) if space is None else space.get
    return Single(owner, key, name, functools.partial(get, key, ABSENT), put)


def cell(owner: CellType, name: str) -> Single:
    empty = CellType()

    def get() -> Argument:
        return ABSENT if owner == empty else owner.cell_contents  # which compares no contents

    def put(value: Argument) -> None:
        if value is ABSENT:
            del owner.cell_contents
        else:
            owner.cell_contents = value

    return Single(owner, name, name, get, put)


def contents(owner: Any, name: str) -> Single | None:
    """All that a set, a queue, an array or a generator of random numbers holds, as one value."""
    box = functools.partial(Single, owner, "", name)
    if isinstance(owner, set | collections.deque | bytearray):
        frozen = frozenset if isinstance(owner, set) else tuple
        return box(functools.partial(frozen, owner), functools.partial(_refill, owner))
    if isinstance(owner, np.ndarray) and not owner.dtype.hasobject:
        return box(owner.tobytes, lambda new: np.put(owner, range(owner.size), _array(owner, new)))
    if type(owner) is random.Random:
        return box(owner.getstate, owner.setstate)
    if isinstance(owner, np.random.Generator | np.random.RandomState):
        return box(lambda: _Frozen.of(owner), lambda new: new.put(owner))
    return None


def _refill(owner: Any, items: Collection[object]) -> None:
    owner.clear()
    (owner.update if isinstance(owner, set) else owner.extend)(items)


def _array(like: np.ndarray, data: bytes) -> np.ndarray:
    return np.frombuffer(data, like.dtype)


class _Frozen(bytes):
    """The state of one of numpy's generators."""

    @classmethod
    def of(cls, generator: Any) -> _Frozen:
        is_old = isinstance(generator, np.random.RandomState)
        return cls(pickle.dumps(generator.get_state() if is_old else generator.bit_generator.state))

    def put(self, generator: Any) -> None:
        if isinstance(generator, np.random.RandomState):
            generator.set_state(pickle.loads(self))
        else:
            generator.bit_generator.state = pickle.loads(self)
