"""A module whose tensors no cast, average or offloading can change."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from sparsecal.hf import upgrade_module_state


class CastProof(nn.Module):
    """Its `EXACT` tensors are plain attributes, since tools do arithmetic on all buffers.

    In a state dict each is its bytes, as uint8, which even a cast of the whole state to bf16 keeps.
    """

    EXACT: ClassVar[dict[str, torch.dtype]] = {}  # by name
    STAYS_ON_CPU: ClassVar[tuple[str, ...]] = ()

    def exact_tensors(self) -> dict[str, Tensor]:
        return {name: each for name in self.EXACT if (each := vars(self).get(name)) is not None}

    def exact(self, name: str) -> Any:
        """In its own dtype, also where `functional_call` has put the bytes in its place."""
        tensor, dtype = getattr(self, name), self.EXACT[name]
        return tensor if tensor is None or tensor.dtype == dtype else tensor.view(dtype)

    def show_as_buffers(self) -> None:
        """For a loader, which fills only parameters and buffers."""
        for name in self.exact_tensors():
            self._buffers[name] = vars(self).pop(name).view(torch.uint8)

    def take_from_buffers(self) -> None:
        for name in self.EXACT.keys() & self._buffers.keys():
            if (bits := self._buffers.pop(name)) is not None and bits.is_floating_point():
                bits = bits.to(torch.uint8)  # the whole state has been cast
            vars(self)[name] = None if bits is None else bits.view(self.EXACT[name])

    def _save_to_state_dict(self, state: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        for name, tensor in self.exact_tensors().items():
            state[prefix + name] = tensor.view(torch.uint8)

    def _load_from_state_dict(self, state: Any, prefix: str, *others: Any) -> None:
        for key in state.keys() & {prefix + name for name in self.EXACT}:
            if state[key].dtype == torch.int16:  # scales, as version 2 of the format has them
                state[key] = state[key].view(torch.uint8)
        self.show_as_buffers()
        try:
            super()._load_from_state_dict(state, prefix, *others)
        finally:
            self.take_from_buffers()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Take only the device."""
        for name, tensor in self.exact_tensors().items():
            if name not in self.STAYS_ON_CPU:
                vars(self)[name] = tensor.to(fn(tensor.new_empty(0, dtype=torch.uint8)).device)
        return super()._apply(fn, recurse)

    def __setstate__(self, state: dict[str, Any]) -> None:
        upgrade_module_state(state)
        super().__setstate__(state)
        self.take_from_buffers()  # where earlier releases kept them
        for name in self.EXACT:
            vars(self).setdefault(name, None)  # one that they did not have
