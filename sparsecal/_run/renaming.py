"""Matches a run's names to a model's, where one of the two is of a wrapper around the other."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sparsecal._errors import InputError, name_some
from sparsecal._run.layer import Layer


class Renaming(NamedTuple):
    """What the names begin with in the run, and in the model. Each is empty or ends in a dot."""

    stored: str = ""
    own: str = ""

    def to_own(self, name: str) -> str | None:
        """None for a layer of the wrapper that is outside the model."""
        return self.own + name[len(self.stored) :] if name.startswith(self.stored) else None

    def to_stored(self, name: str) -> str | None:
        return Renaming(self.own, self.stored).to_own(name)


def _prefixes(name: str) -> Iterator[str]:
    yield ""
    yield from (name[: at + 1] for at, letter in enumerate(name) if letter == ".")


def find_renaming(stored: Sequence[Layer], layers: Sequence[Layer]) -> Renaming:
    """The one under which the most stored layers are the model's. No change if there is none."""
    own = {layer.name: layer for layer in layers}
    stored = [layer for layer in stored if layer.role != "adapter"]  # it may have been merged
    if all(layer.name in own for layer in stored):
        return Renaming()

    def fits(layer: Layer, renaming: Renaming) -> bool:
        found = own.get(renaming.to_own(layer.name) or "")
        return found is not None and layer.in_features in (0, found.in_features)

    firsts = {prefix: layer for layer in reversed(stored) for prefix in _prefixes(layer.name)}
    matched = {}
    for prefix, first in firsts.items():
        rest = first.name[len(prefix) :]
        # A wrapper's other layers may be left out only if what remains is the whole model.
        is_all = prefix == "" or all(layer.name.startswith(prefix) for layer in stored)
        ends = [name for name in own if f".{name}".endswith(f".{rest}")] if is_all else [rest]
        for renaming in (Renaming(prefix, name.removesuffix(rest)) for name in ends if name in own):
            inside = [layer for layer in stored if layer.name.startswith(prefix)]
            if all(fits(layer, renaming) for layer in inside):
                matched[renaming] = len(inside)
    most = max(matched.values(), default=0)
    # Taking off `net.model.` and putting on `model.` is the same as taking off `net.`.
    best = [each for each in matched if matched[each] == most and not _shares_an_end(each)]
    if len(best) > 1:
        ways = sorted(f"{each.stored}* as {each.own}*" for each in best)
        raise InputError(
            f"the run's layers fit the model in several ways ({name_some(ways)}): calibrate "
            "and mask the one module that is meant"
        )
    return best[0] if best else Renaming()


def _shares_an_end(renaming: Renaming) -> bool:
    return all(renaming) and len({prefix.split(".")[-2] for prefix in renaming}) == 1
