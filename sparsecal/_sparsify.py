"""Implements `sparsify`, which puts masks on a model in place, and the handle that it returns."""

from contextlib import ExitStack
from typing import Any, Self

from torch import nn

from sparsecal._errors import InputError
from sparsecal._hf.acceleration.generate_calls import turn_cache_on
from sparsecal._masking.hold import Hold
from sparsecal._masking.mask import KeepRule
from sparsecal._masking.mask_hooks import AttachedMasks, holds_masks, masks_in
from sparsecal._masking.resolve import Masking, PlanSource, resolve_masking
from sparsecal._model.hook_points import find_hook_points
from sparsecal._model.hooks import forget_compiled_graphs
from sparsecal._model.wrappers import unwrap
from sparsecal._run.layers import Patterns
from sparsecal._run.plan import RULE_HAS_NO_THRESHOLDS, DensePrefix, Plan


class Sparsified:
    """Masks that are on a model, until `remove` or the end of a `with` block."""

    def __init__(self, model: nn.Module, masking: Masking, kernels: bool, hold: bool) -> None:
        masks: Any = masking.masks
        plan, prefix = masking.plan, masking.dense_prefix
        if plan is None and (kernels or hold or holds_masks(model)):
            raise InputError(RULE_HAS_NO_THRESHOLDS)
        self._plan, self._in_block = plan, False
        self._hold = Hold(model, masks, plan) if hold and plan else None
        _remove_earlier_masks(model)
        # If any step fails, the stack undoes the earlier ones. Otherwise `remove` does that.
        with ExitStack() as undo:
            undo.callback(forget_compiled_graphs)
            to_attach = masks
            if plan and holds_masks(model):
                # This is imported here because it imports numba, which is slow.
                from sparsecal._hf.serialization.sparse_model import replacing_masks

                # A loaded model takes the masks of its own layers, and manages its own kernels.
                taken = undo.enter_context(replacing_masks(model, masks, plan, kernels, hold))
                to_attach = {point: mask for point, mask in masks.items() if point not in taken}
                kernels = False
            if to_attach:
                attached = undo.enter_context(AttachedMasks(model, to_attach, prefix))
                if kernels:
                    from sparsecal._hf.acceleration.switch import KernelSwitch

                    undo.callback(turn_cache_on(unwrap(model)))
                    switch = KernelSwitch(attached)
                    undo.callback(switch.remove)
                    switch.turn_on()
            if self._hold:
                undo.enter_context(self._hold)
            for owner in {mask.owner for mask in masks.values()}:
                owner.sparsified = self
                undo.callback(setattr, owner, "sparsified", None)
            self._undo = undo.pop_all()
        forget_compiled_graphs()

    def plan(self) -> Plan:
        """Return the plan that is applied. With `hold`, it has the thresholds reached in training.

        Raises:
            InputError: If the masks come from a rule, which has no thresholds.

        Example:
            >>> with sparsecal.sparsify(model, result) as masks:
            ...     masks.plan() == result.plan()
            True
        """
        if self._plan is None:
            raise InputError(RULE_HAS_NO_THRESHOLDS)
        return self._hold.plan() if self._hold else self._plan

    @property
    def achieved_sparsity(self) -> float | None:
        """Return the model's sparsity over about the last ten training steps.

        It is None without `hold`, and before the first training call.
        """
        return self._hold.achieved_sparsity() if self._hold else None

    def remove(self) -> None:
        """Remove the masks, and put the model back as it was.

        Example:
            >>> masks = sparsecal.sparsify(model, result)
            >>> masks.remove()
        """
        self._undo.close()

    def __enter__(self) -> Self:
        self._in_block = True
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def _remove_earlier_masks(model: nn.Module) -> None:
    """Undo any earlier `sparsify`, so that running a notebook cell again does not stack masks."""
    for earlier in {mask.owner.sparsified for mask in masks_in(model) if mask.owner} - {None}:
        if earlier._in_block:
            raise InputError("the model is already inside a `with sparsify(...)` block")
        earlier.remove()


def sparsify(
    model: nn.Module,
    result: PlanSource | KeepRule,
    *,
    dense_prefix: DensePrefix | None = None,
    clip: bool | None = None,
    kernels: bool = False,
    hold: bool = False,
    include: Patterns = None,
    exclude: Patterns = None,
) -> Sparsified:
    """Zero each input of a linear layer that is below its threshold, until the masks are removed.

    Args:
        model: The model to mask, in place. A second call replaces the first call's masks. A model
            from `load_model` gets its own masks back afterwards, except that with `hold` it keeps
            the thresholds that training has reached.
        result: A result, a plan, a run's folder or a {name: threshold} mapping; or a rule, as
            in `sparsecal.rules`.
        dense_prefix, clip, include, exclude: As for `Result.plan`, with the same defaults.
            With a plan, leave them out: one that contradicts it is an error.
        kernels: Skip the weights of masked inputs while decoding, which makes it faster.
        hold: While the model trains, move each threshold so that its layer keeps its sparsity.

    Returns:
        A handle to the masks. They stay on until its `remove` is called, or its `with` block ends.

    Example:
        >>> with sparsecal.sparsify(model, result):
        ...     model.generate(batches[0][:1], max_new_tokens=4).shape
        torch.Size([1, 28])
    """
    if hold and kernels:
        raise InputError("hold is for training and kernels for decoding: give only one of them")
    masking = resolve_masking(
        result,
        find_hook_points(model),
        dense_prefix=dense_prefix,
        clip=clip,
        include=include,
        exclude=exclude,
    )
    return Sparsified(model, masking, kernels, hold)
