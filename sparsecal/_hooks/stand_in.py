"""Runs visitors at the products of fused experts, which are no modules and take no hooks."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from sparsecal._hooks.visitor import Visitor
from sparsecal._model.positions import Positions, Rows
from sparsecal._model.sites import Site


class Handle(NamedTuple):
    site: Site
    visitor: Visitor
    positions: Positions
    stand_in: "StandIn"

    def remove(self) -> None:
        self.stand_in.detach(self)


class StandIn:
    """Takes the place of one attribute of the experts' module, while it has visitors."""

    def __init__(self, module: Any, attribute: str) -> None:
        self.module, self.attribute = module, attribute
        self.original = vars(module).get(attribute)
        self.handles: list[Handle] = []
        setattr(module, attribute, self)

    def attach(self, site: Site, visitor: Visitor, positions: Positions) -> Handle:
        handle = Handle(site, visitor, positions, self)
        self.handles = sorted([*self.handles, handle], key=lambda each: each.visitor.order)
        return handle

    def detach(self, handle: Handle) -> None:
        self.handles = [each for each in self.handles if each is not handle]
        if not self.handles and self.original is None:
            delattr(self.module, self.attribute)
        elif not self.handles:
            setattr(self.module, self.attribute, self.original)

    def visit(
        self,
        product: str,
        x: Tensor,
        rows_of: Callable[[Handle], Rows],
        multiply: Callable[..., Tensor],
    ) -> Tensor:
        """One product of all the experts, with its visitors before and after it."""
        visits = [(h.visitor, rows_of(h)) for h in self.handles if h.site.product == product]
        arguments: dict[str, Tensor] = {}
        for visitor, rows in visits:
            x = visitor.before(x, rows)
            arguments |= visitor.arguments(x, rows)
        y = multiply(x, **arguments)
        for visitor, rows in visits:
            y = visitor.after(y, rows) if visitor.changes_output else y
        return y
