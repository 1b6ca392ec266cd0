"""Reads what a model returns: the tensor to compare, what it holds, and which tokens count."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from sparsecal._errors import InputError, warn
from sparsecal._model.batches import Batch, input_ids_of, real_tokens
from sparsecal._model.hook_points import vocabulary_sizes
from sparsecal._model.labels import find_labels
from sparsecal._model.scopes import is_causal
from sparsecal._model.transformers_facts import is_transformers_model
from sparsecal._model.wrappers import unwrap
from sparsecal._utils import IGNORED_LABEL

_MAIN_KEYS = ("logits", "sentence_embedding")
_POOLED_KEYS = ("image_embeds", "text_embeds", "pooler_output")
_CLASSIFIER_NAMES = {"classifier", "fc", "head", "heads"}  # as in torchvision and timm
_ONE_LABEL = (None, "single_label_classification")  # transformers' kinds of problem with a softmax


def output_tensors(output: Any) -> list[Tensor]:
    leaves = tree_leaves(dict(output) if isinstance(output, Mapping) else output)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point()]


def main_output(output: Any) -> Tensor:
    """The logits or the embedding, or else the first floating-point tensor that is no loss."""
    for key in _MAIN_KEYS if isinstance(output, Mapping) else ():
        if isinstance(output.get(key), Tensor):
            return output[key]
    if not (tensors := output_tensors(output)):
        raise InputError(f"the model returned a {type(output).__name__} with no tensor to compare")
    return next((tensor for tensor in tensors if tensor.dim()), tensors[0])


def compared_output(model: nn.Module, batch: Batch, output: Any) -> Tensor:
    """Return `main_output`, with its token axis back if the model flattened it for its loss."""
    main, ids = main_output(output), input_ids_of(model, batch)
    if ids is not None and main.dim() == 2 and len(main) == ids.numel() > len(ids):
        sequences = main.unflatten(0, ids.shape)
        return sequences if is_over_vocabulary(model, sequences) else main
    return main


def pooled_embedding(model: nn.Module, output: Any) -> Tensor | None:
    """Return the one embedding for each example, if the model gives it beside its tokens'."""
    if not isinstance(output, Mapping) or any(key in output for key in _MAIN_KEYS):
        return None
    inner = unwrap(model)
    # BERT's pooler is left over from its pretraining. Its users pool the tokens themselves.
    if hasattr(inner, "pooler") and getattr(inner, "main_input_name", "") == "input_ids":
        return None
    return next((output[key] for key in _POOLED_KEYS if output.get(key) is not None), None)


def own_loss(model: nn.Module, batch: Batch, output: Any) -> tuple[float, int] | None:
    """Return the loss that a language model from outside transformers gave, and its label count."""
    ids = input_ids_of(model, batch)
    if ids is None or is_transformers_model(unwrap(model)):
        return None
    labels, main = find_labels(model, batch, ids.shape), compared_output(model, batch, output)
    if labels is None or not labels.reach_model:
        return None
    if labels.are_next_tokens is None and not is_over_vocabulary(model, main):
        return None  # It labels its tokens with something else than tokens.
    named = [output["loss"]] if isinstance(output, Mapping) and "loss" in output else output
    loss = next((tensor for tensor in output_tensors(named) if tensor.numel() == 1), None)
    predicted = labels.values[:, 1:] if labels.are_next_tokens is False else labels.values
    return None if loss is None else (loss.item(), int((predicted != IGNORED_LABEL).sum()))


def is_over_vocabulary(model: nn.Module, output: Tensor) -> bool:
    """Whether the output is a language model's [batch, tokens, vocabulary] logits."""
    if output.dim() != 3:
        return False
    if hasattr(model, "get_output_embeddings"):
        return model.get_output_embeddings() is not None  # type: ignore[operator]
    return output.shape[-1] in vocabulary_sizes(model)


def is_over_classes(model: nn.Module, output: Tensor) -> bool:
    """Whether the output is a classifier's [batch, classes] or [batch, tokens, classes] logits."""
    if output.dim() not in (2, 3) or (width := output.shape[-1]) < 2:
        return False
    for module in unwrap(model).modules():  # the classifier may be inside the user's own module
        kind, config = type(module).__name__, getattr(module, "config", None)
        if "Classification" in kind and getattr(config, "num_labels", 0) == width:
            return getattr(config, "problem_type", None) in _ONE_LABEL
        if kind.endswith("ForCTC") and getattr(config, "vocab_size", 0) == width:
            return True
        if getattr(module, "num_classes", 0) == width:
            return True
    layers = [(name, each) for name, each in model.named_modules() if isinstance(each, nn.Linear)]
    return any(
        last.out_features == width and not _CLASSIFIER_NAMES.isdisjoint(name.split(".")[-2:])
        for name, last in layers[-1:]
    )


def holds_logits(model: nn.Module, output: Tensor) -> bool:
    return is_over_vocabulary(model, output) or is_over_classes(model, output)


def divergences(dense: Tensor, sparse: Tensor) -> Tensor:
    """KL(dense || sparse) in nats, over the last axis of two sets of logits."""
    p, q = dense.float().log_softmax(-1), sparse.float().log_softmax(-1)
    return (p.exp() * (p - q).masked_fill(p.isneginf(), 0)).sum(-1)


class Scored(NamedTuple):
    """Each is [batch, tokens]."""

    kept: Tensor | None  # the positions that count; None for an output that counts whole
    targets: Tensor | None = None  # for a language model; IGNORED_LABEL where there is none
    by_labels: bool = False  # whether labels leave out more than the padding

    def among(self, counted: Tensor) -> "Scored":
        if self.kept is None or self.kept.shape != counted.shape:
            return self  # an output with no token axis
        return self._replace(kept=self.kept & counted.to(self.kept.device))


def scored_tokens(model: nn.Module, batch: Batch, output: Tensor) -> Scored:
    real = real_tokens(model, batch, output)
    labels = find_labels(model, batch, output.shape[:2]) if output.dim() >= 3 else None
    is_language = is_over_vocabulary(model, output)
    if labels is None and not is_language:
        return Scored(real)
    if real is None:
        real = output.new_ones(output.shape[:2], dtype=torch.bool)
    inner, targets = unwrap(model), torch.full_like(real, IGNORED_LABEL, dtype=torch.long)
    labelled = real if labels is None else real & (labels.values != IGNORED_LABEL).to(real.device)
    by_labels = not torch.equal(labelled, real)

    if getattr(getattr(inner, "config", None), "is_encoder_decoder", False):
        targets = targets if labels is None else labels.values.to(targets)
    elif is_language and is_causal(inner) is not False:
        tokens = input_ids_of(model, batch) if labels is None else labels.values
        if labels is not None and labels.are_next_tokens:
            targets = labels.values.to(targets).where(real, IGNORED_LABEL)
            if is_transformers_model(inner):
                warn(
                    "the labels are the next tokens already, and are scored as such. The model's "
                    "own loss shifts them a second time, so it is wrong for these batches"
                )
        elif labels is not None and labels.are_next_tokens is None and is_causal(inner) is None:
            return Scored(labelled, targets, by_labels)  # Only the model knows what they mean.
        elif tokens is not None and tokens.shape == real.shape:
            targets[:, :-1] = tokens.to(targets)[:, 1:].where(real[:, 1:], IGNORED_LABEL)
        labelled = real & (targets != IGNORED_LABEL)  # a label is for the position before it
    return Scored(labelled if by_labels else real, targets if is_language else None, by_labels)


Loss = Callable[[Any, Any], Tensor]
