"""Applies a plan to a model, in place."""

from contextlib import ExitStack
from typing import Any, Self

from torch import nn

from sparsecal._errors import InputError
from sparsecal._hf.calls import cache_turned_on
from sparsecal._masking.hold import Hold
from sparsecal._masking.mask import KeepRule
from sparsecal._masking.masks import AdapterMasks, applied_to, forget, holds_masks, remember
from sparsecal._masking.resolve import Masking, PlanSource, resolve_masking
from sparsecal._model.hooks import Tap, forget_compiled_graphs
from sparsecal._model.sites import find_sites
from sparsecal._model.tokens import Positions
from sparsecal._model.wrappers import unwrap
from sparsecal._run.layers import Patterns
from sparsecal._run.plan import DEFAULT_DENSE_PREFIX, NO_RULE, PROMPT, DensePrefix, Plan


class Sparsified:
    """Masks that are in place, until `remove` or the end of a `with` block."""

    def __init__(self, model: nn.Module, masking: Masking, kernels: bool, hold: bool) -> None:
        masks: Any = masking.masks
        prefix, plan = masking.dense_prefix, masking.plan
        if plan is None and (kernels or hold or holds_masks(model)):
            raise InputError(NO_RULE)
        self._plan, self._in_block = plan, False
        # Training decodes nothing, so its tokens stand in for the decoded ones.
        positions = Positions(model, DEFAULT_DENSE_PREFIX if hold and prefix == PROMPT else prefix)
        self._hold = Hold(model, masks, plan, positions) if hold and plan else None
        self._replace_earlier(model)
        with ExitStack() as undo:
            undo.callback(forget_compiled_graphs)
            undo.callback(setattr, positions, "removed", True)
            if plan and holds_masks(model):
                from sparsecal._hf.loaded import replacing_masks  # late: numba is slow to import

                taken = undo.enter_context(replacing_masks(model, masks, plan, kernels, hold))
                masks = {site: mask for site, mask in masks.items() if site not in taken}
            elif kernels:
                from sparsecal._hf.kernels import accelerate

                undo.enter_context(cache_turned_on(unwrap(model)))
                # A kernel does all the work of its site, so only the other sites get hooks.
                taken = undo.enter_context(accelerate(model, masks, positions))
                masks = {site: mask for site, mask in masks.items() if site not in taken}
            tap = Tap(positions, masks)
            tap.owner = self  # the model's hooks keep this object alive
            undo.enter_context(tap)
            if self._hold:
                tap.add(undo.enter_context(self._hold).counters)
            elif plan and plan.is_held and not holds_masks(model):
                undo.enter_context(AdapterMasks(masking.masks, positions)).attach(model)
            remember(model, self)
            undo.callback(forget, self)
            self._undo = undo.pop_all()
        forget_compiled_graphs()

    @staticmethod
    def _replace_earlier(model: nn.Module) -> None:
        """Running a notebook cell again must not put masks on top of masks."""
        if isinstance(earlier := applied_to(model), Sparsified):
            if earlier._in_block:
                raise InputError("the model is already inside a `with sparsify(...)` block")
            earlier.remove()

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
        find_sites(model),
        dense_prefix=dense_prefix,
        clip=clip,
        include=include,
        exclude=exclude,
    )
    return Sparsified(model, masking, kernels, hold)
