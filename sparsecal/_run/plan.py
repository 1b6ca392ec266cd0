"""Defines the `Plan`, which says which layers of a model to mask and how, and fits one to a model.

Masks, kernels and exports are all built from a plan. Only MNN's export and the int4+ scheme read
the run behind it too.
"""

import base64
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from difflib import get_close_matches
from numbers import Real
from pathlib import Path
from typing import Any, Final, Literal, NamedTuple, get_args

import numpy as np

from sparsecal._errors import InputError
from sparsecal._run.layers import (
    STRAY_ZEROS,
    Layer,
    Patterns,
    Role,
    as_patterns,
    mean_sparsities,
    skip_reasons,
    sparsity_of,
)
from sparsecal._run.mnn import renamed_for
from sparsecal._run.record import Record
from sparsecal._run.run import Run
from sparsecal._schemes import SPARSE_LAYER_MULTIPLE
from sparsecal._utils import name_some

DensePrefix = int | Literal["prompt"]
# With this dense prefix, only the tokens that are decoded one at a time are masked.
PROMPT: Final = "prompt"
# The first token is an attention sink, and masking it costs far more than masking any other.
DEFAULT_DENSE_PREFIX = 1
# This is longer than any sequence, and still fits in an int32.
MAX_DENSE_PREFIX = 1 << 30
# This is the format version of `Plan.to_dict`. In version 1, the dense prefix is always a number.
# Version 3 added the layers' residual thresholds.
_VERSION = 3
_BIAS_DTYPE = "<f4"
# A larger file is not read as a plan. One of 30,000 layers with learned biases takes half of this.
_MAX_FILE_BYTES = 1 << 30
RULE_HAS_NO_THRESHOLDS = (
    "a rule has no thresholds, which plans, kernels, hold, sweeps and exports need: "
    "calibrate, and pass the result"
)


def is_rule(source: object) -> bool:
    """Say whether this is a rule: a function that chooses inputs, as in `sparsecal.rules`."""
    return callable(source) and not hasattr(source, "named_modules")


def check_dense_prefix(prefix: Any) -> DensePrefix:
    """Return a user's `dense_prefix` unchanged, or raise an `InputError` if it is not valid."""
    if prefix != PROMPT and not (isinstance(prefix, int) and 0 <= prefix <= MAX_DENSE_PREFIX):
        raise InputError(
            f"dense_prefix must be a whole number from 0 to {MAX_DENSE_PREFIX:,}, or {PROMPT!r}, "
            f"not {prefix!r}"
        )
    return prefix


@dataclass(frozen=True)
class LayerPlan:
    """The part of a plan that is about one layer.

    Attributes:
        threshold: The mask zeroes the inputs with `|x| < threshold`.
        max_value: The largest input magnitude in calibration. It is the clip value if the plan
            clips.
        sparsity: The sparsity that the threshold gave in calibration.
        packed_bias: The learned bias as bytes, which unlike an array are immutable and hashable.
        residual_threshold: For a layer with exact zeros of its own, the least magnitude at which an
            input reads its residual row. It is None for other layers, whose threshold decides that.
    """

    layer: Layer
    threshold: float
    max_value: float | None = None
    sparsity: float | None = None
    packed_bias: bytes | None = field(default=None, repr=False)
    residual_threshold: float | None = None

    def __post_init__(self) -> None:
        for label, value in (
            ("threshold", self.threshold),
            ("max value", self.max_value or 0),
            ("residual threshold", self.residual_threshold or 0),
        ):
            if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
                raise InputError(
                    f"the {label} of {self.layer.name} must be finite and at least 0: {value!r}"
                )

    @property
    def bias(self) -> np.ndarray | None:
        """The learned bias, fp32 [out_features]. It is added to the output of masked tokens."""
        return None if self.packed_bias is None else np.frombuffer(self.packed_bias, _BIAS_DTYPE)


@dataclass(frozen=True, repr=False)
class Plan:
    """Which layers to mask, and how. This is all that `sparsify` needs, without the histograms.

    Get one from `Result.plan`, and pass it wherever a result is accepted. It is immutable, and can
    be pickled or, through `to_dict`, stored as JSON.

    Attributes:
        rules: The threshold and the other values of each masked layer, in model order. These are
            unrelated to the functions of `sparsecal.rules`.
        dense_prefix: How many tokens at the start of each sequence stay dense, or "prompt".
        clip: Whether inputs are also clamped to their layer's max value.
        include, exclude: The globs that chose the layers.
        simulate: The 16-bit dtype that calibration rounded the inputs to, if any.
        fingerprint: Identifies the weights that the thresholds were calibrated on.
        run: The run that the plan was made from, which sweeps, plots and model cards use. It is
            neither stored nor compared.

    Example:
        >>> plan = result.plan(exclude="*.o_proj")
        >>> sparsecal.Plan.from_dict(json.loads(json.dumps(plan.to_dict()))) == plan
        True
    """

    rules: tuple[LayerPlan, ...]
    dense_prefix: DensePrefix = DEFAULT_DENSE_PREFIX
    clip: bool = False
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    simulate: str | None = None
    fingerprint: str | None = None
    run: Run | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        check_dense_prefix(self.dense_prefix)
        if not self.rules:
            raise InputError(
                "there is no layer to mask: every layer with a threshold is either excluded, or "
                "stays dense unless include names it (the output head, routers and adapters)"
            )
        if self.clip and any(entry.max_value is None for entry in self.rules):
            raise InputError("clip needs max values: pass a result or a run's folder that has them")

    def thresholds(self) -> dict[str, float]:
        """Return {layer name: threshold} for the layers that are masked, in model order.

        Example:
            >>> "lm_head" in result.plan().thresholds()
            False
        """
        return {entry.layer.name: entry.threshold for entry in self.rules}

    def to_dict(self) -> dict[str, Any]:
        """Return the plan as JSON values, which `from_dict` reads back.

        Example:
            >>> result.plan(clip=True).to_dict()["clip"]
            True
        """
        return {
            "version": _VERSION,
            "dense_prefix": self.dense_prefix,
            "clip": self.clip,
            "include": list(self.include),
            "exclude": list(self.exclude),
            "simulate": self.simulate,
            "fingerprint": self.fingerprint,
            "layers": [_layer_plan_to_dict(entry) for entry in self.rules],
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Plan":
        """Rebuild a plan from the output of `to_dict`.

        Args:
            stored: What `to_dict` returned, in this release or an earlier one.

        Returns:
            A plan that equals the original.

        Raises:
            InputError: If the dict is damaged, or was written by a newer release.

        Example:
            >>> sparsecal.Plan.from_dict(result.plan().to_dict()).dense_prefix
            1
        """
        try:
            if int(stored["version"]) > _VERSION:
                raise InputError("this plan was written by a newer sparsecal: upgrade sparsecal")
            if stored["clip"] not in (True, False):
                raise ValueError(f"clip must be true or false, not {stored['clip']!r}")
            return cls(
                tuple(map(_layer_plan_from_dict, stored["layers"])),
                stored["dense_prefix"],
                bool(stored["clip"]),
                as_patterns(stored["include"]),
                as_patterns(stored["exclude"]),
                stored["simulate"],
                stored["fingerprint"],
            )
        except InputError:
            raise
        except (LookupError, OverflowError, TypeError, ValueError) as error:
            cause = f"it lacks the key {error}" if isinstance(error, KeyError) else error
            raise InputError(f"this is not a plan, or is a damaged one: {cause}") from error

    def __reduce__(self) -> tuple[Any, ...]:
        # Going through the dict keeps private class names out of a pickle.
        return Plan.from_dict, (self.to_dict(),)

    def __repr__(self) -> str:
        options = f"dense_prefix={self.dense_prefix!r}, clip={self.clip}"
        return f"<Plan: {len(self.rules)} layers, {options}>"


# A pickle stores this module name, which must be the public one.
Plan.__module__ = "sparsecal"


def read_plan(path: Path) -> Plan | None:
    """Return the plan that a JSON file holds, or None if the path is anything else."""
    stored = None
    # Errors are ignored, since the caller then tries the path as a run, and that names the problem.
    with suppress(OSError, ValueError, RecursionError):
        if path.suffix.lower() == ".json" and path.stat().st_size <= _MAX_FILE_BYTES:
            stored = json.loads(path.read_text("utf-8-sig"))
    if isinstance(stored, dict) and isinstance(stored.get("layers"), list):
        return Plan.from_dict(stored)
    return None


def _layer_plan_to_dict(entry: LayerPlan) -> dict[str, Any]:
    return asdict(entry.layer) | {
        "threshold": entry.threshold,
        "max_value": entry.max_value,
        "sparsity": entry.sparsity,
        "bias": entry.packed_bias and base64.b64encode(entry.packed_bias).decode(),
        "residual_threshold": entry.residual_threshold,
    }


def _layer_plan_from_dict(stored: Mapping[str, Any]) -> LayerPlan:
    shape = int(stored["in_features"]), int(stored["out_features"])
    layer = Layer(str(stored["name"]), stored["role"], *shape)
    bias = None if stored["bias"] is None else base64.b64decode(stored["bias"], validate=True)
    if layer.role not in (roles := get_args(Role)):
        raise ValueError(f"the role of {layer.name} is {layer.role!r}, and must be one of {roles}")
    if bias is not None and len(bias) != 4 * shape[1]:
        raise ValueError(f"the bias of {layer.name} does not have {shape[1]} values")
    sparsity = None if stored["sparsity"] is None else float(stored["sparsity"])
    limits = stored["threshold"], stored["max_value"]
    return LayerPlan(layer, *limits, sparsity, bias, stored.get("residual_threshold"))


def _layer_plans_of_run(run: Run) -> Iterator[LayerPlan]:
    """Yield a `LayerPlan` for each layer that has a threshold."""
    for record in run.records:
        if (threshold := run.thresholds.get(record.name)) is not None:
            bias = None if record.bias is None else record.bias.astype(_BIAS_DTYPE).tobytes()
            sparsity, residual = record.sparsity_at(threshold), _residual_threshold(run, record)
            yield LayerPlan(record.layer, threshold, record.max, sparsity, bias, residual)


def _residual_threshold(run: Run, record: Record) -> float | None:
    """Return a layer's `LayerPlan.residual_threshold`, which is 0 at a target of 0."""
    seen, target = record.seen, run.settings.sparsity
    if target is None or not seen.count or seen.zero_fraction <= STRAY_ZEROS:
        return None
    if not run.settings.zeros_are_free:
        return None  # A run of an earlier release gives the plan that it gave there.
    multiple = SPARSE_LAYER_MULTIPLE * sparsity_of(target, record.name) * seen.zero_fraction
    return multiple * seen.nonzero_mean


def _bare_layer_plan(name: str, threshold: Any, max_value: float | None = None) -> LayerPlan:
    """Make the `LayerPlan` of a layer whose role and shape are unknown."""
    # A user's threshold may be a tensor or an array that holds one number.
    if hasattr(threshold, "item") and math.prod(getattr(threshold, "shape", ())) == 1:
        threshold = threshold.item()
    return LayerPlan(Layer(str(name), "linear", 0, 0), threshold, max_value)


def fit_to_layers(entries: Sequence[LayerPlan], layers: Sequence[Layer]) -> tuple[LayerPlan, ...]:
    """Match the entries of a plan to the layers of a model.

    Args:
        entries: One `LayerPlan` per masked layer, under the names that it had in calibration.
        layers: The model's linear layers.

    Returns:
        The entries with the model's own names, roles and shapes, in model order.

    Raises:
        InputError: If the model lacks one of the layers, or has it in another shape.
    """
    in_model = {layer.name: layer for layer in layers}
    renaming, by_name = find_renaming([entry.layer for entry in entries], layers), {}
    for entry in entries:
        name = renaming.to_model(entry.layer.name)
        # If the model lacks an adapter, that adapter has been merged into the model's weights.
        if name is not None and (name in in_model or entry.layer.role != "adapter"):
            by_name[name] = entry
    # Thresholds without shapes may be MNN's, which uses Llama's names and splits a fused qkv_proj.
    if not any(entry.layer.weights for entry in by_name.values()):
        pairs = {name: (entry.threshold, entry.max_value) for name, entry in by_name.items()}
        pairs = renamed_for(in_model, pairs)
        by_name = {name: _bare_layer_plan(name, *pair) for name, pair in pairs.items()}
    if missing := [name for name in by_name if name not in in_model]:
        closest = get_close_matches(missing[0], in_model, n=1)
        hint = f" (the closest that it has is {closest[0]})" if closest else ""
        raise InputError(f"the model has no linear layer {name_some(missing)}{hint}")
    for name, entry in by_name.items():
        old, new = entry.layer, in_model[name]
        was, now = (old.out_features, old.in_features), (new.out_features, new.in_features)
        # Added tokens give the head more outputs. Its threshold is on inputs, and so still holds.
        is_resized_head = new.role == "head" and was[1] == now[1] and not entry.packed_bias
        if old.weights and was != now and not is_resized_head:
            raise InputError(f"the result is of another model: {name} was {was}, and is {now}")
    return tuple(replace(by_name[n], layer=layer) for n, layer in in_model.items() if n in by_name)


def select_layer_names(
    layers: Sequence[Layer], include: Patterns, exclude: Patterns, also_masked: Sequence[str] = ()
) -> set[str]:
    """Select the layers to mask.

    Args:
        layers: All linear layers.
        include: If there are any of these globs, only the layers that match one are masked.
        exclude: The layers that match one of these globs stay dense.
        also_masked: The names of heads, routers and adapters to mask. Layers of those roles stay
            dense unless they are named here or match `include`.

    Returns:
        The names of the layers to mask.
    """
    left_out = skip_reasons([layer.name for layer in layers], include, exclude, skip_raster=False)
    names = {layer.name for layer in layers if include or layer.masked_by_default}
    return names.union(also_masked).difference(left_out)


def make_plan(
    source: Run | Mapping[str, float],
    layers: Sequence[Layer] | None = None,
    *,
    dense_prefix: DensePrefix = DEFAULT_DENSE_PREFIX,
    clip: bool = False,
    include: Patterns = None,
    exclude: Patterns = None,
) -> Plan:
    """Make a plan from a run or from bare thresholds.

    Args:
        source: A run, or {layer name: threshold}.
        layers: The model's linear layers, if the model is at hand. The plan is then checked against
            them, and uses their names.
        dense_prefix, clip, include, exclude: As in `Result.plan`.

    Returns:
        The plan.

    Raises:
        InputError: If no layer is left to mask, or if the thresholds are of another model.
    """
    entries: Sequence[LayerPlan]
    if isinstance(source, Run):
        entries, also_masked = list(_layer_plans_of_run(source)), source.settings.also_masked
        stored_layers = [record.layer for record in source.records]
        origin: tuple[Any, ...] = source.settings.simulate, source.settings.fingerprint, source
    else:
        entries = [_bare_layer_plan(name, threshold) for name, threshold in source.items()]
        also_masked, stored_layers, origin = (), [entry.layer for entry in entries], ()
    if layers is None:
        layers = stored_layers
    else:
        if also_masked:
            renaming = find_renaming([entry.layer for entry in entries], layers)
            also_masked = tuple(filter(None, map(renaming.to_model, also_masked)))
        entries = fit_to_layers(entries, layers)
    include, exclude = as_patterns(include), as_patterns(exclude)
    names = select_layer_names(layers, include, exclude, also_masked)
    chosen = tuple(entry for entry in entries if entry.layer.name in names)
    return Plan(chosen, dense_prefix, bool(clip), include, exclude, *origin)


def mean_sparsity(entries: Iterable[LayerPlan]) -> float | None:
    """Return the sparsity that some layers of a plan had in calibration, weighted by their sizes.

    The result is None if there is no layer, or if the plan was made from bare thresholds.
    """
    known = {e.layer: (e.threshold, e.sparsity) for e in entries if e.sparsity is not None}
    return mean_sparsities(known).masked if known else None


def options_of(plan: Plan) -> dict[str, Any]:
    """Return the keyword arguments with which `make_plan` applies this plan's options to a run."""
    return {name: getattr(plan, name) for name in ("dense_prefix", "clip", "include", "exclude")}


class Renaming(NamedTuple):
    """A change of prefix between the layers' names in a run and their names in a model.

    It is needed when only one of the two has a wrapper around the model, such as a LightningModule.
    Each prefix is either empty or ends in a dot.

    Attributes:
        stored_prefix: What the names start with in the run.
        model_prefix: What the names start with in the model.
    """

    stored_prefix: str = ""
    model_prefix: str = ""

    def to_model(self, name: str) -> str | None:
        """Convert a run's name to the model's. None for a wrapper's layer outside the model."""
        if not name.startswith(self.stored_prefix):
            return None
        return self.model_prefix + name.removeprefix(self.stored_prefix)

    def to_stored(self, name: str) -> str | None:
        """Convert a model's name to the run's. None for a layer outside the calibrated module."""
        return Renaming(self.model_prefix, self.stored_prefix).to_model(name)


def _prefixes(name: str) -> list[str]:
    """Return "", "a." and "a.b." for the name "a.b.c"."""
    return ["", *(name[: index + 1] for index, char in enumerate(name) if char == ".")]


def find_renaming(stored: Sequence[Layer], layers: Sequence[Layer]) -> Renaming:
    """Find the change of prefix under which the most layers of a run are layers of a model.

    Args:
        stored: The run's layers.
        layers: The model's layers.

    Returns:
        The best renaming. It changes nothing if the names already fit, or if no renaming fits.

    Raises:
        InputError: If several renamings fit equally well.
    """
    in_model = {layer.name: layer for layer in layers}
    # Adapters do not count, since they may have been merged into the model's weights.
    stored = [layer for layer in stored if layer.role != "adapter"]
    if all(layer.name in in_model for layer in stored):
        return Renaming()

    def fits(layer: Layer, renaming: Renaming) -> bool:
        match = in_model.get(renaming.to_model(layer.name) or "")
        return match is not None and layer.in_features in (0, match.in_features)

    # Each stored prefix is tried with the first layer under it, which suggests the model's prefix.
    first_under = {prefix: layer for layer in reversed(stored) for prefix in _prefixes(layer.name)}
    layer_counts = {}
    for prefix, first in first_under.items():
        tail = first.name.removeprefix(prefix)
        if all(layer.name.startswith(prefix) for layer in stored):
            candidates = [name for name in in_model if f".{name}".endswith(f".{tail}")]
        else:
            # A wrapper's other layers may be left out only if what remains is the whole model.
            candidates = [tail] if tail in in_model else []
        for renaming in (Renaming(prefix, name.removesuffix(tail)) for name in candidates):
            inside = [layer for layer in stored if layer.name.startswith(prefix)]
            if all(fits(layer, renaming) for layer in inside):
                layer_counts[renaming] = len(inside)
    most = max(layer_counts.values(), default=0)
    best = [r for r, count in layer_counts.items() if count == most and not _is_redundant(r)]
    if len(best) > 1:
        ways = sorted(f"{old}* as {new}*" for old, new in best)
        raise InputError(
            f"the run's layers fit the model in several ways ({name_some(ways)}): calibrate "
            "and mask the one module that is meant"
        )
    return best[0] if best else Renaming()


def _is_redundant(renaming: Renaming) -> bool:
    """Say whether both prefixes end in the same module, so that shorter ones do the same job.

    For example, replacing `net.model.` with `model.` is the same as removing `net.`.
    """
    return all(renaming) and len({prefix.split(".")[-2] for prefix in renaming}) == 1
