"""Replaces the weights of a loaded model, and drops and restores them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from spanwise.core.errors import CheckpointError
from spanwise.kernels.dtypes import FLOAT32, Array
from spanwise.kernels.writable import writable_tensors
from spanwise.layers.linear import Linear
from spanwise.layers.weight_registry import Refresh, WeightRegistry
from spanwise.loading.loader import LoadedModel


@dataclass(eq=False)
class _User:
    """Something that is made from tensors: a packed matrix, or a value that was derived from small ones."""

    names: frozenset[str]
    refresh: Refresh
    registry: WeightRegistry
    order: int
    matrix: Linear | None = None
    arrived: set[str] = field(default_factory=set)
    """Those of `names` that were replaced since it last read them."""


class LiveWeights:
    """Keeps a host copy of each tensor that it is given, so the model is always as if its checkpoint held those.

    A fused matrix is packed as soon as all its parts have come, and otherwise by `settle`, with the other parts as
    they were. So tensors that come one at a time cost no more than all at once.
    """

    def __init__(self, loaded: LoadedModel, exact: bool, copies: Sequence[LoadedModel] = ()) -> None:
        """Unless `exact`, tensors are rounded to the checkpoint's dtype. `copies` are other builds of the model."""
        self._loaded, self._exact, self._builds = loaded, exact, (loaded, *copies)
        self._stale: set[_User] = set()
        self._is_dropped = False
        self.missing: set[str] = set()
        """The tensors that must be sent before the model can run."""
        self.why_missing = ""

    def uses(self, name: str) -> bool:
        """Whether this process holds anything that was made from a tensor."""
        return bool(self._users_of[name])

    def write(self, tensors: Mapping[str, Array]) -> None:
        """Stores tensors that `UpdateChecker` has checked, and refreshes whatever has all its parts."""
        for name, values in tensors.items():
            users = self._users_of[name]
            self._stale.update(users)
            self._keep(name, values)
            for user in users:
                user.arrived.add(name)
            ready = [user for user in users if user.arrived == user.names and user.registry is self._loaded.registry]
            self._refresh(() if self._is_dropped else ready)
        self._require_other_parts({user for name in tensors for user in self._users_of[name]} & self._stale)

    def settle(self) -> None:
        """Packs the matrices that still wait for other parts, except those that need a missing tensor."""
        self._is_dropped = False
        ready = [user for user in self._stale if not user.names & self.missing]
        self._refresh(sorted(ready, key=lambda user: user.order))

    def drop(self, forgets: bool) -> None:
        """Frees the matrices until `settle`. If it `forgets`, it also frees its copies of those that were replaced."""
        source, registry = self._loaded.source, self._loaded.registry
        keys = {name: registry.aliases.get(name, name) for name in registry.entries}
        replaced = {name for name, key in keys.items() if key in source.replaced}
        # The rest come back from the checkpoint, whose open files outlast their names.
        with suppress(*([CheckpointError, OSError] if forgets or len(replaced) == len(keys) else [])):
            source.open()
        self._is_dropped = True
        for user in self._users:
            if user.matrix is not None:
                self._stale.add(user)
                user.matrix.matrix, user.arrived = None, set()
        for name in replaced if forgets else ():
            self.missing.add(name)
            self.why_missing = "sleep(level=2) discarded the copies that load_weights had made"
            del source.replaced[keys[name]]

    @cached_property
    def _users(self) -> list[_User]:
        """The users in this process. A copy's come after the model's own, whose matrices it may share."""
        users: list[_User] = []
        for registry in (build.registry for build in self._builds):
            for matrix in (own for own in registry.matrices if own.is_packed):
                users.append(_User(matrix.sources, matrix.refresh, registry, len(users), matrix))
            for names, method in registry.followers:
                if (refresh := method()) is not None:
                    users.append(_User(names, refresh, registry, len(users)))
        return users

    @cached_property
    def _users_of(self) -> defaultdict[str, list[_User]]:
        users = defaultdict(list)
        for user in self._users:
            for name in user.names:
                users[name].append(user)
        return users

    def _require_other_parts(self, users: set[_User]) -> None:
        """Opens the checkpoint for the parts of fused matrices that have not come. If it is gone, they are missing."""
        source, aliases = self._loaded.source, self._loaded.registry.aliases
        if others := {name for user in users for name in user.names if aliases.get(name, name) not in source.replaced}:
            try:
                source.open()
            except (CheckpointError, OSError):
                self.missing |= others
                self.why_missing = "They are fused with new ones, and the checkpoint can no longer be read"

    def _keep(self, name: str, values: Array) -> None:
        registry, replaced = self._loaded.registry, self._loaded.source.replaced
        key, (dtype, bits) = registry.aliases.get(name, name), registry.stored_types[name]
        if bits:
            dtype = values.dtype
        elif self._exact and values.dtype != dtype:
            dtype = FLOAT32
        kept = replaced[key] if key in replaced and replaced[key].dtype == dtype else np.empty(values.shape, dtype)
        self._loaded.kernels.convert(values, kept)
        replaced[key] = kept
        self.missing.discard(name)

    def _refresh(self, users: Iterable[_User]) -> None:
        for user in users:
            with writable_tensors():
                user.registry.version += user.refresh()
            user.arrived = set()
            self._stale.discard(user)
