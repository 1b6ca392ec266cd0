"""Applies a plan to a model, in place."""

from contextlib import ExitStack
from typing import Any, Self

from torch import nn

from sparsecal._errors import InputError
from sparsecal._hf.acceleration.generate_calls import turn_cache_on
from sparsecal._masking.hold import Hold
from sparsecal._masking.mask import KeepRule
from sparsecal._masking.mask_hooks import (
    AttachedMasks,
    holds_masks,
    masks_in,
)
from sparsecal._masking.resolve import Masking, PlanSource, resolve_masking
from sparsecal._model.hook_points import find_hook_points
from sparsecal._model.hooks import forget_compiled_graphs
from sparsecal._model.wrappers import unwrap
from sparsecal._run.layers import Patterns
from sparsecal._run.plan import NO_RULE, DensePrefix, Plan


class Sparsified:
    """Masks that are in place, until `remove` or the end of a `with` block."""

    def __init__(self, model: nn.Module, masking: Masking, kernels: bool, hold: bool) -> None:
        masks: Any = masking.masks
        plan = masking.plan
        if plan is None and (kernels or hold or holds_masks(model)):
            raise InputError(NO_RULE)
        self._plan, self._in_block = plan, False
        self._hold = Hold(model, masks, plan) if hold and plan else None
        _remove_earlier(model)
        with ExitStack() as undo:
            undo.callback(forget_compiled_graphs)
            own = masks
            if plan and holds_masks(model):
                from sparsecal._hf.serialization.sparse_model import (
                    replacing_masks,  # late: numba is slow to import
                )

                taken = undo.enter_context(replacing_masks(model, masks, plan, kernels, hold))
                own, kernels = (
                    {
                        hook_point: masks[hook_point]
                        for hook_point in masks
                        if hook_point not in taken
                    },
                    False,
                )
            attached = (
                undo.enter_context(AttachedMasks(model, own, masking.dense_prefix)) if own else None
            )
            if kernels and attached:
                from sparsecal._hf.acceleration.switch import KernelSwitch

                undo.callback(turn_cache_on(unwrap(model)))
                undo.callback((running := KernelSwitch(attached)).remove)
                running.turn_on()
            if self._hold:
                undo.enter_context(self._hold)
            for owner in {mask.owner for mask in masks.values()}:
                owner.holder = self
                undo.callback(setattr, owner, "holder", None)
            self._undo = undo.pop_all()
        forget_compiled_graphs()

    def plan(self) -> Plan:
        """The plan that is applied: with `hold`, at the thresholds that training has reached.

        Example:
            >>> with sparsecal.sparsify(model, result) as masks:
            ...     masks.plan() == result.plan()
            True
        """
        if self._plan is None:
            raise InputError(NO_RULE)
        return self._hold.plan() if self._hold else self._plan

    @property
    def achieved_sparsity(self) -> float | None:
        """With `hold`, the model-wide sparsity of about the last ten training steps, or None."""
        return self._hold.achieved_sparsity() if self._hold else None

    def remove(self) -> None:
        """Put the model back as it was.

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


def _remove_earlier(model: nn.Module) -> None:
    """Running a notebook cell again must not put masks on top of masks."""
    for earlier in {mask.owner.holder for mask in masks_in(model) if mask.owner} - {None}:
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
    """Zero every linear input below its layer's threshold, until the masks are removed.

    Args:
        model: It is changed in place. A second call replaces the first one's masks. A model from
            `load_model` gets its own back afterwards, or under `hold` keeps the held ones.
        result: A result, a plan, a run's folder or a {name: threshold} mapping; or a rule, as
            in `sparsecal.rules`.
        dense_prefix, clip, include, exclude: As for `Result.plan`, with the same defaults.
            With a plan, leave them out: one that contradicts it is an error.
        kernels: Skip the weights of masked inputs while decoding, which makes it faster.
        hold: While the model trains, move each threshold so that its layer keeps its sparsity.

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
