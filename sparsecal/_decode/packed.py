"""Layers that hold rounded weights, and turning a model's layers into them."""

import copy
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from sparsecal._decode.experts import PackedExperts
from sparsecal._decode.layout import is_plain_bias, is_plain_experts, is_plain_linear, weight_rows
from sparsecal._decode.long_product import packed_product
from sparsecal._decode.readers import weights_read_outside
from sparsecal._errors import InputError, name_some, warn
from sparsecal._kernels.cpu import packing
from sparsecal._kernels.unpack import weights_of
from sparsecal._model.sites import find_sites, rounded_to
from sparsecal._run.widths import WIDTHS, Weights, Width
from sparsecal._transformers.experts import PRODUCTS, has_usual_form
from sparsecal._transformers.families import has_scaled_rows
from sparsecal._transformers.models import forget_lost_ties


class _NoWeightError(InputError, AttributeError):
    """An AttributeError too, so that `hasattr(layer, "weight")` is False."""


class PackedLinear(nn.Module):
    """A linear layer on rounded weights, in the layout of `_kernels/cpu/tiles.py`.

    Its buffers are integers, so that casting the model to another dtype leaves them alone.
    """

    __module__ = "sparsecal.hf"  # the name that pickle stores

    rows: Tensor  # uint8 [inputs * rows per input, bytes]
    scales: Tensor  # int16 [outputs]: the bits of each output's bf16 scale

    def __init__(self, inputs: int, outputs: int, weights: Weights, bias: nn.Parameter | None):
        super().__init__()
        self.in_features, self.out_features, self.weights = inputs, outputs, weights
        shape = packing.packed_shape(inputs, outputs, self.width)
        self.register_buffer("rows", torch.empty(shape, dtype=torch.uint8, device="meta"))
        self.register_buffer("scales", torch.empty(outputs, dtype=torch.int16, device="meta"))
        self.register_parameter("bias", bias)

    @property
    def width(self) -> Width:
        return WIDTHS[self.weights]

    def forward(self, input: Tensor, second_input: Tensor | None = None) -> Tensor:
        """`second_input` is what multiplies the second rows, if that is not the whole input."""
        if input.shape[-1] != self.in_features:
            raise RuntimeError(f"this layer has {self.in_features} inputs, not {input.shape[-1]}")
        x = input if second_input is None else torch.cat([input, second_input], -1)
        bias = self._parameters["bias"]
        is_whole = not torch.compiler.is_compiling() and self.is_whole()
        is_whole = is_whole and is_plain_bias(bias, x.dtype, x.device, self.out_features)
        return packed_product(x, self.rows, self.scales, bias, is_whole)

    def is_whole(self) -> bool:
        features = self.in_features, self.out_features
        return packing.is_packed(self.rows, self.scales, *features, self.width)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "bits" in state:  # pickled by release 3060e90
            state["weights"] = f"int{state.pop('bits')}"
        super().__setstate__(state)

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            raise _NoWeightError(
                f"an {self.weights} layer has no `weight`, which this code reads: "
                "use the checkpoint's own weights"
            )
        return super().__getattr__(name)

    def extra_repr(self) -> str:
        return f"{self.in_features} -> {self.out_features}, {self.weights}"


class PackedEmbedding(nn.Module):
    """An embedding that was tied to the output head, and now reads the head's rounded weights."""

    __module__ = "sparsecal.hf"

    like: Tensor
    embed_scale = 1.0  # Gemma's name for it

    def __init__(self, head: PackedLinear, original: Any) -> None:
        super().__init__()
        if has_scaled_rows(original):
            self.embed_scale = original.scalar_embed_scale
        self.num_embeddings, self.embedding_dim = head.out_features, head.in_features
        self.heads = (head,)  # in a tuple, or the head would be saved a second time, as a child
        # It holds nothing, but casting the model casts it, and the output takes its dtype.
        self.register_buffer("like", torch.empty(0, dtype=original.weight.dtype), persistent=False)

    def forward(self, input: Tensor) -> Tensor:
        (head,) = self.heads
        found = weights_of(head.rows, head.scales, input.flatten())  # [rows, tokens]
        found = found.unflatten(0, (-1, self.embedding_dim)).sum(0).T.contiguous()
        found = found.view(*input.shape, self.embedding_dim).to(self.like.dtype)
        return found if self.embed_scale == 1 else found * found.new_tensor(self.embed_scale)


def row_names(module: nn.Module) -> list[str]:
    """The buffers in which a module holds packed rows."""
    if isinstance(module, PackedExperts):
        return [module.names(product)[0] for product in module.features]
    return ["rows"] if isinstance(module, PackedLinear) else []


def packed_weights(model: nn.Module) -> Weights | None:
    """What `pack_model` was given for this model, or None if it has no packed layer."""
    return rounded_to(find_sites(model))


def state_size(model: nn.Module) -> int:
    """How many numbers the parameters and packed weights hold, counted once for each name."""
    modules = (module for _, module in model.named_modules(remove_duplicate=False))
    packed = sum(getattr(module, name).numel() for module in modules for name in row_names(module))
    return packed + sum(each.numel() for _, each in model.named_parameters(remove_duplicate=False))


def size_of(model: nn.Module, weights: Weights | None = None) -> int:
    """The bytes that the model's weights take, once they are rounded to `weights`."""
    chosen = (
        _packable(model, weights, weights_read_outside(model, lambda _: None)) if weights else {}
    )
    widths = {model.get_submodule(name): WIDTHS[own] for name, own in chosen.items()}
    rounded = (
        math.prod(packing.packed_shape(each.in_features, each.out_features, widths[site.module]))
        for site in find_sites(model)
        if site.module in widths
        for each in site.layers
    )
    gone = {each for module in widths for each in module.parameters() if each.dim() > 1}
    packed = (getattr(module, name) for module in model.modules() for name in row_names(module))
    return sum(rounded) + sum(each.nbytes for each in {*model.parameters(), *packed} - gone)


def _packable(model: nn.Module, weights: Weights, read: set[Tensor]) -> dict[str, Weights]:
    """The name and the width of each module that `pack_model` replaces."""
    names, chosen, left = {module: name for name, module in model.named_modules()}, {}, set()
    for site in find_sites(model):
        module, role = site.module, site.layers[0].role
        if role in ("router", "adapter"):
            continue  # they are small, and much depends on them
        is_plain = is_plain_linear(module) and not site.obstacle and module.weight not in read
        if is_plain or is_plain_experts(module):
            chosen[names[module]] = WIDTHS[weights].head if role == "head" else weights
        else:
            left.add(names[module])
    if left:
        warn(
            "these are no plain linear layers or experts, or the model reads their weights itself, "
            f"so they are not rounded: {name_some(sorted(left))}"
        )
    return chosen


def replace_layer(model: nn.Module, name: str, weights: Weights) -> Any:
    """Put an empty packed layer, or empty packed experts, wherever that module is."""
    old: Any = model.get_submodule(name)
    new: nn.Module
    if has_usual_form(old):
        new = PackedExperts(old, weights)
    else:
        inputs, outputs = weight_rows(old).shape
        new = PackedLinear(inputs, outputs, weights, old.bias)
    _replace(model, old, new)
    return new


def _replace(model: nn.Module, old: nn.Module, new: nn.Module) -> None:
    new.train(old.training)
    for parent in list(model.modules()):
        parent._modules.update({key: new for key, child in parent._modules.items() if child is old})


def _is_plain_embedding(module: Any) -> bool:
    return (type(module) is nn.Embedding or has_scaled_rows(module)) and module.max_norm is None


def pack_model(
    model: nn.Module, weights: Weights, release: Callable[[Tensor], None] = lambda _: None
) -> None:
    """Round the model's linear layers and experts in place, one at a time.

    `release` gets each old weight that the model no longer holds.
    """
    chosen = _packable(model, weights, weights_read_outside(model, release))
    if not chosen:
        raise InputError(f"{type(model).__name__} has no plain linear layer to round to {weights}")
    embeddings = list(filter(_is_plain_embedding, model.modules()))
    for name, own in chosen.items():
        old: Any = model.get_submodule(name)
        packed = dict(_packed_buffers(old, name, own))
        new = replace_layer(model, name, own)
        new._buffers.update(packed)
        for embedding in embeddings:
            if embedding.weight is old._parameters.get("weight"):
                _replace(model, embedding, PackedEmbedding(new, embedding))
        for weight in set(old.parameters()).difference(model.parameters()):
            release(weight)
    forget_lost_ties(model)


def _packed_buffers(module: Any, name: str, weights: Weights) -> Iterator[tuple[str, Tensor]]:
    if has_usual_form(module):
        own = {PackedExperts.names(product): getattr(module, product) for product in PRODUCTS}
    else:
        own = {("rows", "scales"): weight_rows(module).T}
    for names, weight in own.items():
        rows, scales = packing.pack(weight.cpu(), WIDTHS[weights])
        if not scales.view(torch.bfloat16).isfinite().all():
            raise InputError(f"{name} cannot be rounded to {weights}: a weight is NaN or infinite")
        yield from zip(names, (rows.to(weight.device), scales.to(weight.device)), strict=True)


def rounded_copy(model: Any, weights: Weights | None) -> Any:
    """A copy of the model with these weights. It shares every tensor that is not rounded."""
    if (own := packed_weights(model)) and weights not in (None, own):
        raise InputError(f"the model's weights are {own} already: start from the checkpoint's")
    tensors = (*model.parameters(), *model.buffers())
    twin = copy.deepcopy(model, {id(tensor): tensor for tensor in tensors})
    if weights and not own:
        pack_model(twin, weights)
    return twin
