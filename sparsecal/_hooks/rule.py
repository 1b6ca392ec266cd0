"""The mask of a rule: a function chooses the inputs to keep, where a plan has a threshold."""

from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor, nn

from sparsecal._errors import InputError
from sparsecal._hooks.visitor import Order, Visitor
from sparsecal._model.positions import Rows
from sparsecal._model.sites import Site

# (a layer, its input [tokens, inputs]) -> True at the inputs to keep
KeepRule = Callable[[nn.Module, Tensor], Tensor]


class RuleMask(Visitor):
    """The rule sees no padding and no dense token, so not even a mean over tokens counts them."""

    order = Order.MASK

    def __init__(self, site: Site, rule: KeepRule, chosen: list[bool]) -> None:
        self._site, self._rule, self.chosen = site, rule, chosen

    def before(self, x: Tensor, rows: Rows) -> Tensor:
        if x.is_nested:
            parts = [self.before(part, rows) for part in x.unbind()]
            return torch.nested.as_nested_tensor(parts, layout=x.layout)
        wanted = rows.maskable
        if rows.expert is not None and not all(self.chosen):
            is_chosen = torch.tensor(self.chosen, device=x.device)[rows.expert]
            wanted = is_chosen if wanted is None else wanted & is_chosen
        tokens = x.detach().reshape(-1, x.shape[-1]) if wanted is None else x.detach()[wanted]
        if not len(tokens):
            return x
        if wanted is None:
            return x.masked_fill(~self._kept(tokens).reshape(x.shape), 0)
        dropped = torch.zeros_like(x, dtype=torch.bool)
        dropped[wanted] = ~self._kept(tokens)
        return x.masked_fill(dropped, 0)

    def _kept(self, tokens: Tensor) -> Tensor:
        name = self._site.layers[0].name
        try:
            kept = self._rule(self._site.module, tokens)
        except InputError as error:
            raise InputError(f"{name}: {error}") from error
        shapes = tokens.shape, tokens.shape[1:], (1, tokens.shape[1])
        if not isinstance(kept, Tensor) or kept.dtype != torch.bool or kept.shape not in shapes:
            got = f"{kept.dtype} {tuple(kept.shape)}" if isinstance(kept, Tensor) else type(kept)
            raise InputError(
                f"a rule must return a boolean tensor of its input's shape: at {name} that is "
                f"{tuple(tokens.shape)}, and it returned {got}"
            )
        return kept.expand_as(tokens)


def rule_masks(
    sites: Sequence[Site], rule: KeepRule, names: Collection[str]
) -> dict[Site, RuleMask]:
    chosen = {site: [layer.name in names for layer in site.layers] for site in sites}
    return {site: RuleMask(site, rule, own) for site, own in chosen.items() if any(own)}
