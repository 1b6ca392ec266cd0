"""The Plan: what to do to each layer of a model. Every back end reads this, and nothing else."""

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
from sparsecal._run.layers import Layer, Patterns, Role, as_patterns, mean_sparsities, skip_reasons
from sparsecal._run.mnn import renamed_for
from sparsecal._run.run import Run
from sparsecal._utils import name_some

DensePrefix = int | Literal["prompt"]
PROMPT: Final = "prompt"  # only the tokens that are decoded one at a time are masked
DEFAULT_DENSE_PREFIX = 1
MAX_DENSE_PREFIX = 1 << 30
_VERSION = 2  # the dense prefix of version 1 is always a number
_BIAS_DTYPE = "<f4"
_MAX_BYTES = 1 << 30  # of a file. The plan of 30,000 layers with learned biases takes half of this
NO_RULE = (
    "a rule has no thresholds, which plans, kernels, hold, sweeps and exports need: "
    "calibrate, and pass the result"
)


def is_rule(source: object) -> bool:
    """Whether this is a function that chooses inputs, as those of `sparsecal.rules` are."""
    return callable(source) and not hasattr(source, "named_modules")


def check_dense_prefix(prefix: Any) -> DensePrefix:
    if prefix != PROMPT and not (isinstance(prefix, int) and 0 <= prefix <= MAX_DENSE_PREFIX):
        raise InputError(
            f"dense_prefix must be a whole number from 0 to {MAX_DENSE_PREFIX:,}, or {PROMPT!r}, "
            f"not {prefix!r}"
        )
    return prefix


@dataclass(frozen=True)
class LayerPlan:
    """What happens at one layer."""

    layer: Layer
    threshold: float
    max_value: float | None = None  # the bound on the inputs, if the plan clips
    sparsity: float | None = None  # the share of zeros that the threshold gave in calibration
    packed_bias: bytes | None = field(default=None, repr=False)  # bytes, so that it cannot change

    def __post_init__(self) -> None:
        for what, value in (("threshold", self.threshold), ("max value", self.max_value or 0)):
            if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
                raise InputError(
                    f"the {what} of {self.layer.name} must be finite and at least 0: {value!r}"
                )

    @property
    def bias(self) -> np.ndarray | None:
        """The learned bias, fp32 [out_features]. It is added to the output of masked tokens."""
        return None if self.packed_bias is None else np.frombuffer(self.packed_bias, _BIAS_DTYPE)


@dataclass(frozen=True, repr=False)
class Plan:
    """Which layers to mask, and how: all that `sparsify` needs, without the counts.

    Get one from `Result.plan`, and pass it wherever a result is accepted. It never changes, and can
    be pickled or, through `to_dict`, stored as JSON.

    Attributes:
        dense_prefix: How many tokens at the start of each sequence stay dense, or "prompt".
        clip: Whether inputs are also clamped to their layer's max value.
        include, exclude: The globs that chose the layers.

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
    simulate: str | None = None  # the precision that calibration rounded the inputs to
    fingerprint: str | None = None  # of the weights that the thresholds fit
    # The run behind it, for sweeps, plots and a model card. It is neither stored nor compared.
    run: Run | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        check_dense_prefix(self.dense_prefix)
        if not self.rules:
            raise InputError(
                "there is no layer to mask: none has a threshold, but for those that are excluded "
                "or that stay dense unless include names them (the output head, routers, adapters)"
            )
        if self.clip and any(rule.max_value is None for rule in self.rules):
            raise InputError("clip needs max values: pass a result or a run's folder that has them")

    def thresholds(self) -> dict[str, float]:
        """{layer name: threshold} of the layers that are masked, in model order.

        Example:
            >>> "lm_head" in result.plan().thresholds()
            False
        """
        return {rule.layer.name: rule.threshold for rule in self.rules}

    def to_dict(self) -> dict[str, Any]:
        """The plan as JSON values, which `from_dict` reads back.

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
            "layers": [_rule_to_dict(rule) for rule in self.rules],
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Plan":
        """The plan that `to_dict` described.

        Args:
            stored: What `to_dict` returned, in this release or an earlier one.

        Example:
            >>> sparsecal.Plan.from_dict(result.plan().to_dict()).dense_prefix
            1
        """
        try:
            if stored["version"] > _VERSION:
                raise InputError("this plan was written by a newer sparsecal: upgrade sparsecal")
            return cls(
                tuple(map(_rule_from_dict, stored["layers"])),
                stored["dense_prefix"],
                bool(stored["clip"]),
                tuple(stored["include"]),
                tuple(stored["exclude"]),
                stored["simulate"],
                stored["fingerprint"],
            )
        except InputError:
            raise
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(f"this is no plan, or a damaged one: {error!r}") from error

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan.from_dict, (self.to_dict(),)  # so that a pickle names nothing private

    def __repr__(self) -> str:
        options = f"dense_prefix={self.dense_prefix!r}, clip={self.clip}"
        return f"<Plan: {len(self.rules)} layers, {options}>"


Plan.__module__ = "sparsecal"  # the name that pickle stores


def read_plan(path: Path) -> Plan | None:
    """Return the plan that a JSON file holds, or None if the path is anything else."""
    stored = None
    with suppress(OSError, ValueError, RecursionError):  # The reader of runs says what is wrong.
        if path.suffix.lower() == ".json" and path.stat().st_size <= _MAX_BYTES:
            stored = json.loads(path.read_text("utf-8-sig"))
    is_plan = isinstance(stored, dict) and isinstance(stored.get("layers"), list)
    return Plan.from_dict(stored) if stored and is_plan else None


def _rule_to_dict(rule: LayerPlan) -> dict[str, Any]:
    return asdict(rule.layer) | {
        "threshold": rule.threshold,
        "max_value": rule.max_value,
        "sparsity": rule.sparsity,
        "bias": rule.packed_bias and base64.b64encode(rule.packed_bias).decode(),
    }


def _rule_from_dict(stored: Mapping[str, Any]) -> LayerPlan:
    shape = int(stored["in_features"]), int(stored["out_features"])
    layer = Layer(str(stored["name"]), stored["role"], *shape)
    bias = None if stored["bias"] is None else base64.b64decode(stored["bias"], validate=True)
    if layer.role not in get_args(Role) or (bias is not None and len(bias) != 4 * shape[1]):
        raise ValueError(f"the role or the bias of {layer.name} is wrong")
    sparsity = None if stored["sparsity"] is None else float(stored["sparsity"])
    return LayerPlan(layer, stored["threshold"], stored["max_value"], sparsity, bias)


def _rules_of(source: Run | Mapping[str, float]) -> list[LayerPlan]:
    """A rule for every layer that has a threshold."""
    if not isinstance(source, Run):
        # `item` unwraps a tensor or an array of one number.
        return [
            LayerPlan(Layer(str(name), "linear", 0, 0), value.item() if _is_one(value) else value)  # type: ignore[attr-defined]
            for name, value in source.items()
        ]
    return [
        LayerPlan(
            record.layer,
            threshold,
            record.max,
            record.sparsity_at(threshold),
            None if record.bias is None else record.bias.astype(_BIAS_DTYPE).tobytes(),
        )
        for record in source.records
        if (threshold := source.thresholds.get(record.layer.name)) is not None
    ]


def _is_one(value: object) -> bool:
    return hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1


def fit_rules(rules: Iterable[LayerPlan], layers: Sequence[Layer]) -> tuple[LayerPlan, ...]:
    """The rules with a model's own names, roles and shapes, or an error if they are another's."""
    own, rules = {layer.name: layer for layer in layers}, list(rules)
    renaming = find_renaming([rule.layer for rule in rules], layers)
    named = ((renaming.to_own(rule.layer.name), rule) for rule in rules)
    # An adapter that the model lacks has been merged into its weights.
    by_name = {n: r for n, r in named if n is not None and (n in own or r.layer.role != "adapter")}
    if not any(rule.layer.weights for rule in by_name.values()):  # MNN splits a fused qkv_proj
        values = renamed_for(own, {n: (r.threshold, r.max_value) for n, r in by_name.items()})
        by_name = {
            name: LayerPlan(Layer(name, "linear", 0, 0), *pair) for name, pair in values.items()
        }
    if lacking := [name for name in by_name if name not in own]:
        closest = get_close_matches(lacking[0], own, n=1)
        hint = f" (the closest that it has is {closest[0]})" if closest else ""
        raise InputError(f"the model has no linear layer {name_some(lacking)}{hint}")
    for name, rule in by_name.items():
        was, now = ((each.out_features, each.in_features) for each in (rule.layer, own[name]))
        # A threshold is one of inputs, so it outlasts the new outputs of added tokens.
        has_grown = own[name].role == "head" and was[1] == now[1] and not rule.packed_bias
        if rule.layer.weights and was != now and not has_grown:
            raise InputError(f"the result is of another model: {name} was {was}, and is {now}")
    return tuple(replace(by_name[name], layer=own[name]) for name in own if name in by_name)


def chosen_names(
    layers: Sequence[Layer], include: Patterns, exclude: Patterns, also: Sequence[str] = ()
) -> set[str]:
    """The head, routers and adapters stay dense, unless `include` or `also` has them."""
    left_out = skip_reasons([layer.name for layer in layers], include, exclude, skip_raster=False)
    wanted = (each for each in layers if include or each.masked_by_default or each.name in also)
    return {layer.name for layer in wanted}.difference(left_out)


def make_plan(
    source: Run | Mapping[str, float],
    layers: Sequence[Layer] | None = None,
    *,
    dense_prefix: DensePrefix = DEFAULT_DENSE_PREFIX,
    clip: bool = False,
    include: Patterns = None,
    exclude: Patterns = None,
) -> Plan:
    """Choose the layers to mask. `layers` are those of the model, if it is at hand."""
    run = source if isinstance(source, Run) else None
    rules: Sequence[LayerPlan] = _rules_of(source)
    also = run.settings.also_masked if run else ()
    if layers is None:
        layers = [record.layer for record in run.records] if run else [r.layer for r in rules]
    else:
        if also:
            renaming = find_renaming([rule.layer for rule in rules], layers)
            also = tuple(filter(None, map(renaming.to_own, also)))
        rules = fit_rules(rules, layers)
    include, exclude = as_patterns(include), as_patterns(exclude)
    names = chosen_names(layers, include, exclude, also)
    chosen = tuple(rule for rule in rules if rule.layer.name in names)
    origin = (run.settings.simulate, run.settings.fingerprint, run) if run else ()
    return Plan(chosen, dense_prefix, bool(clip), include, exclude, *origin)


def mean_sparsity(plan: Plan) -> float | None:
    """Of the masked layers in calibration, by weight count. None for bare thresholds."""
    known = {r.layer: (r.threshold, r.sparsity) for r in plan.rules if r.sparsity is not None}
    return mean_sparsities(known).masked if known else None


def options_of(plan: Plan) -> dict[str, Any]:
    """The arguments of `make_plan` that treat another run as this plan treats its own."""
    return {name: getattr(plan, name) for name in ("dense_prefix", "clip", "include", "exclude")}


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
