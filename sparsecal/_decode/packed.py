"""Layers that hold rounded weights, and turning a model's layers into them."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from sparsecal._decode.layout import is_plain_bias, is_plain_linear, needs_gradient, weight_rows
from sparsecal._decode.long_product import suits_matrix_unit, unpacked_product
from sparsecal._decode.readers import weights_read_outside
from sparsecal._errors import InputError, name_some, warn
from sparsecal._kernels.cpu import packing, prompt, simd
from sparsecal._kernels.cpu.product import MAX_TOKENS, sparse_product
from sparsecal._kernels.unpack import weights_of
from sparsecal._model.sites import find_sites, rounded_to
from sparsecal._run.widths import WIDTHS, Weights, Width
from sparsecal._transformers.models import forget_lost_ties

PROMPT_TOKENS = 4  # from this many unmasked tokens on, the prompt's kernel is the faster one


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
        rows, scales, bias = self.rows, self.scales, self._parameters["bias"]
        if self._suits_kernels(x):
            tokens = x.shape[:-1].numel()
            if tokens >= PROMPT_TOKENS and x.dtype in prompt.DTYPES and not suits_matrix_unit(x):
                return prompt.prompt_product(x, rows, scales, bias)
            if tokens <= MAX_TOKENS:
                return sparse_product(x, None, rows, scales, bias, None, 0.0, torch.inf)
        return unpacked_product(x, rows, scales, bias)

    def _suits_kernels(self, x: Tensor) -> bool:
        bias = self._parameters["bias"]
        return (
            not (torch.compiler.is_compiling() or needs_gradient(x, bias))
            and type(x) is Tensor
            and x.is_cpu
            and x.dtype in simd.FORMATS
            and x.numel() > 0
            and self.is_whole()
            and is_plain_bias(bias, x.dtype, x.device, self.out_features)
        )

    def is_whole(self) -> bool:
        """Whether the buffers are still what a kernel, which checks nothing, takes them for."""
        rows, scales = self.rows, self.scales
        shape = packing.packed_shape(self.in_features, self.out_features, self.width)
        return (
            (rows.dtype, rows.shape) == (torch.uint8, shape)
            and (scales.dtype, scales.shape) == (torch.int16, (self.out_features,))
            and all(each.is_cpu and each.is_contiguous() for each in (rows, scales))
        )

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

    def __init__(self, head: PackedLinear, dtype: torch.dtype) -> None:
        super().__init__()
        self.num_embeddings, self.embedding_dim = head.out_features, head.in_features
        self.heads = (head,)  # in a tuple, or the head would be saved a second time, as a child
        # It holds nothing, but casting the model casts it, and the output takes its dtype.
        self.register_buffer("like", torch.empty(0, dtype=dtype), persistent=False)

    def forward(self, input: Tensor) -> Tensor:
        (head,) = self.heads
        found = weights_of(head.rows, head.scales, input.flatten())  # [rows, tokens]
        found = found.unflatten(0, (-1, self.embedding_dim)).sum(0).T.contiguous()
        return found.view(*input.shape, self.embedding_dim).to(self.like.dtype)


def packed_weights(model: nn.Module) -> Weights | None:
    """What `pack_model` was given for this model, or None if it has no packed layer."""
    return rounded_to(find_sites(model))


def state_size(model: nn.Module) -> int:
    """How many numbers the parameters and packed weights hold, counted once for each name."""
    modules = (module for _, module in model.named_modules(remove_duplicate=False))
    packed = sum(module.rows.numel() for module in modules if isinstance(module, PackedLinear))
    return packed + sum(each.numel() for _, each in model.named_parameters(remove_duplicate=False))


def _packable(
    model: nn.Module, weights: Weights, read: set[Tensor]
) -> Iterator[tuple[str, Weights]]:
    """The name and the width of each layer that `pack_model` replaces."""
    names, left = {module: name for name, module in model.named_modules()}, set()
    for site in find_sites(model):
        role = site.layers[0].role
        if role in ("router", "adapter"):
            continue  # they are small, and much depends on them
        if site.obstacle or not is_plain_linear(site.module) or site.module.weight in read:
            left.add(names[site.module])
        else:
            yield names[site.module], WIDTHS[weights].head if role == "head" else weights
    if left:
        warn(
            "these are no plain linear layers, or the model reads their weights itself, so they "
            f"are not rounded: {name_some(sorted(left))}"
        )


def replace_layer(model: nn.Module, name: str, weights: Weights) -> PackedLinear:
    """Put an empty packed layer in a layer's place, and in that of an embedding tied to it."""
    old: Any = model.get_submodule(name)
    (inputs, outputs), dtype = weight_rows(old).shape, weight_rows(old).dtype
    new = PackedLinear(inputs, outputs, weights, old.bias).train(old.training)
    for parent in list(model.modules()):
        for key, child in list(parent._modules.items()):
            if child is old:
                parent._modules[key] = new
            elif _is_plain_embedding(child) and child.weight is old.weight:  # type: ignore[union-attr]
                parent._modules[key] = PackedEmbedding(new, dtype).train(old.training)
    return new


def _is_plain_embedding(module: nn.Module | None) -> bool:
    return type(module) is nn.Embedding and module.max_norm is None


def pack_model(
    model: nn.Module, weights: Weights, release: Callable[[Tensor], None] = lambda _: None
) -> None:
    """Round the model's linear layers in place, one at a time.

    `release` gets each old weight that the model no longer holds.
    """
    chosen = list(_packable(model, weights, weights_read_outside(model, release)))
    if not chosen:
        raise InputError(f"{type(model).__name__} has no plain linear layer to round to {weights}")
    for name, own in chosen:
        weight: Any = model.get_submodule(name).weight
        rows, scales = packing.pack(weight_rows(model.get_submodule(name)).T.cpu(), WIDTHS[own])
        if not scales.view(torch.bfloat16).isfinite().all():
            raise InputError(f"{name} cannot be rounded to {weights}: a weight is NaN or infinite")
        layer = replace_layer(model, name, own)
        layer.rows, layer.scales = rows.to(weight.device), scales.to(weight.device)
        if not any(weight is each for each in model.parameters()):
            release(weight)
    forget_lost_ties(model)


def rounded_copy(model: Any, weights: Weights | None) -> Any:
    """A copy of the model with these weights. It shares every tensor that is not rounded."""
    if (own := packed_weights(model)) and weights not in (None, own):
        raise InputError(f"the model's weights are {own} already: start from the checkpoint's")
    tensors = (*model.parameters(), *model.buffers())
    twin = copy.deepcopy(model, {id(tensor): tensor for tensor in tensors})
    if weights and not own:
        pack_model(twin, weights)
    return twin
