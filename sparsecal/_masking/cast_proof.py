"""Defines a module whose tensors survive dtype casts, weight averaging and offloading unchanged."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from sparsecal.hf import upgrade_module_state


class CastProof(nn.Module):
    """A module with tensors that must stay bit-exact, such as thresholds or quantized weights.

    Those tensors are plain attributes and not buffers, since other tools do arithmetic on all
    buffers. A state dict holds each as its bytes in uint8, which survive even a cast of the whole
    state to bf16.

    Attributes:
        EXACT: The name and the dtype of each such tensor. The attribute of that name may be None.
        STAYS_ON_CPU: The names in `EXACT` whose tensors do not follow the module to a device.
    """

    EXACT: ClassVar[dict[str, torch.dtype]] = {}
    STAYS_ON_CPU: ClassVar[tuple[str, ...]] = ()

    def exact_tensors(self) -> dict[str, Tensor]:
        """Return the `EXACT` tensors that are not None, by name."""
        return {name: vars(self)[name] for name in self.EXACT if vars(self).get(name) is not None}

    def exact(self, name: str) -> Any:
        """Return one `EXACT` tensor in its own dtype.

        `functional_call` puts the bytes from a state dict in the attribute's place, so the
        attribute itself may be uint8.

        Args:
            name: A key of `EXACT`.

        Returns:
            The tensor, or None if the module has none under that name.
        """
        tensor, dtype = getattr(self, name), self.EXACT[name]
        return tensor if tensor is None or tensor.dtype == dtype else tensor.view(dtype)

    def show_as_buffers(self) -> None:
        """Turn the `EXACT` tensors into uint8 buffers, since a loader fills no plain attributes."""
        for name in self.exact_tensors():
            self._buffers[name] = vars(self).pop(name).view(torch.uint8)

    def take_from_buffers(self) -> None:
        """Turn the buffers of `show_as_buffers` back into plain attributes of their own dtypes."""
        for name in self.EXACT.keys() & self._buffers.keys():
            raw = self._buffers.pop(name)
            # The bytes are floats if the whole state dict has been cast.
            if raw is not None and raw.is_floating_point():
                raw = raw.to(torch.uint8)
            vars(self)[name] = None if raw is None else raw.view(self.EXACT[name])

    def _save_to_state_dict(self, state: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        for name, tensor in self.exact_tensors().items():
            state[prefix + name] = tensor.view(torch.uint8)

    def _load_from_state_dict(self, state: Any, prefix: str, *others: Any) -> None:
        for key in state.keys() & {prefix + name for name in self.EXACT}:
            # Version 2 of the export format stores scales as int16, and not as bytes.
            if state[key].dtype == torch.int16:
                state[key] = state[key].view(torch.uint8)
        self.show_as_buffers()
        try:
            super()._load_from_state_dict(state, prefix, *others)
        finally:
            self.take_from_buffers()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Move the `EXACT` tensors to the device that `fn` leads to, and ignore its dtype."""
        for name, tensor in self.exact_tensors().items():
            if name not in self.STAYS_ON_CPU:
                vars(self)[name] = tensor.to(fn(tensor.new_empty(0, dtype=torch.uint8)).device)
        return super()._apply(fn, recurse)

    def __setstate__(self, state: dict[str, Any]) -> None:
        upgrade_module_state(state)
        super().__setstate__(state)
        # A pickle from an earlier release holds these tensors as buffers, and may lack some.
        self.take_from_buffers()
        for name in self.EXACT:
            vars(self).setdefault(name, None)
