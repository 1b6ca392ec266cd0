"""Reads a model's output: which tensor to compare, whether it holds logits, and what to score."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from sparsecal._errors import InputError, warn
from sparsecal._model.batches import Batch, input_ids_of, non_padding_tokens
from sparsecal._model.hook_points import vocabulary_sizes
from sparsecal._model.labels import find_labels
from sparsecal._model.transformers_facts import is_causal, is_encoder_decoder, is_transformers_model
from sparsecal._model.wrappers import unwrap
from sparsecal._utils import IGNORED_LABEL

# `loss(output, batch)` is a user's function that returns a scalar tensor.
Loss = Callable[[Any, Any], Tensor]

# transformers and sentence-transformers return their main output under these keys.
_MAIN_KEYS = ("logits", "sentence_embedding")
# transformers' encoders return one embedding for each example under these keys.
_POOLED_KEYS = ("image_embeds", "text_embeds", "pooler_output")
# torchvision and timm give these names to the last layer of a classifier.
_CLASSIFIER_NAMES = {"classifier", "fc", "head", "heads"}
# With these values of `config.problem_type`, transformers takes a softmax over the classes.
_SOFTMAX_PROBLEMS = (None, "single_label_classification")


def output_tensors(output: Any) -> list[Tensor]:
    """Return the floating-point tensors in a model's output.

    Args:
        output: A tensor, or any nesting of tuples, lists and mappings.

    Returns:
        The tensors, in the order in which the output holds them.
    """
    leaves = tree_leaves(dict(output) if isinstance(output, Mapping) else output)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point()]


def main_output(output: Any) -> Tensor:
    """Return the tensor of a model's output by which dense and masked models are compared.

    Args:
        output: What the model returned.

    Returns:
        The logits or the sentence embedding. If the output names neither, its first floating-point
        tensor that is not a scalar, such as a loss. If it has only scalars, the first of them.

    Raises:
        InputError: If the output holds no floating-point tensor.
    """
    for key in _MAIN_KEYS:
        if isinstance(output, Mapping) and isinstance(output.get(key), Tensor):
            return output[key]
    if not (tensors := output_tensors(output)):
        raise InputError(f"the model returned a {type(output).__name__} with no tensor to compare")
    return next((tensor for tensor in tensors if tensor.dim()), tensors[0])


def compared_output(model: nn.Module, batch: Batch, output: Any) -> Tensor:
    """Return `main_output`, with its token axis restored if the model flattened it for its loss.

    Args:
        model: The model that was called.
        batch: The batch that it got.
        output: What it returned.

    Returns:
        The main output. A language model's logits are [batch, tokens, vocabulary].
    """
    main, ids = main_output(output), input_ids_of(model, batch)
    if ids is not None and main.dim() == 2 and len(main) == ids.numel() > len(ids):
        sequences = main.unflatten(0, ids.shape)
        return sequences if _holds_token_logits(model, sequences) else main
    return main


def pooled_embedding(model: nn.Module, output: Any) -> Tensor | None:
    """Return an encoder's one embedding for each example.

    Args:
        model: The model that was called.
        output: What it returned.

    Returns:
        The embeddings [batch, ...], or None unless the model returns them beside its tokens' ones.
    """
    if not isinstance(output, Mapping) or any(key in output for key in _MAIN_KEYS):
        return None
    inner = unwrap(model)
    # BERT's pooler is left over from its pretraining. Its users pool the tokens themselves.
    if hasattr(inner, "pooler") and getattr(inner, "main_input_name", "") == "input_ids":
        return None
    return next((output[key] for key in _POOLED_KEYS if output.get(key) is not None), None)


def returned_loss(model: nn.Module, batch: Batch, output: Any) -> tuple[float, int] | None:
    """Return the loss that a language model from outside transformers has computed itself.

    Args:
        model: The model that was called.
        batch: The batch that it got.
        output: What it returned.

    Returns:
        The mean loss and the number of labels that it covers, or None if there is no such loss.
    """
    ids = input_ids_of(model, batch)
    if ids is None or is_transformers_model(unwrap(model)):
        return None
    labels, main = find_labels(model, batch, ids.shape), compared_output(model, batch, output)
    if labels is None or not labels.reach_model:
        return None
    if labels.are_next_tokens is None and not _holds_token_logits(model, main):
        return None  # The labels are something other than token ids, such as tags.
    candidates = [output["loss"]] if isinstance(output, Mapping) and "loss" in output else output
    loss = next((tensor for tensor in output_tensors(candidates) if tensor.numel() == 1), None)
    predicted = labels.values[:, 1:] if labels.are_next_tokens is False else labels.values
    return None if loss is None else (loss.item(), int((predicted != IGNORED_LABEL).sum()))


def _holds_token_logits(model: nn.Module, output: Tensor) -> bool:
    """Say whether the output is a language model's logits [batch, tokens, vocabulary]."""
    if output.dim() != 3:
        return False
    if hasattr(model, "get_output_embeddings"):
        return model.get_output_embeddings() is not None  # type: ignore[operator]
    return output.shape[-1] in vocabulary_sizes(model)


def holds_class_logits(model: nn.Module, output: Tensor) -> bool:
    """Say whether a model's main output holds a classifier's logits.

    Args:
        model: The model that was called.
        output: Its main output. Logits are [batch, classes] or [batch, tokens, classes].
    """
    if output.dim() not in (2, 3) or (classes := output.shape[-1]) < 2:
        return False
    # The classifier may be inside a module of the user's.
    for module in unwrap(model).modules():
        class_name, config = type(module).__name__, getattr(module, "config", None)
        if "Classification" in class_name and getattr(config, "num_labels", 0) == classes:
            return getattr(config, "problem_type", None) in _SOFTMAX_PROBLEMS
        if class_name.endswith("ForCTC") and getattr(config, "vocab_size", 0) == classes:
            return True
        if getattr(module, "num_classes", 0) == classes:
            return True
    layers = [(name, m) for name, m in model.named_modules() if isinstance(m, nn.Linear)]
    if not layers:
        return False
    name, last = layers[-1]
    return last.out_features == classes and not _CLASSIFIER_NAMES.isdisjoint(name.split(".")[-2:])


def holds_logits(model: nn.Module, output: Tensor) -> bool:
    """Say whether a model's main output holds logits, over a vocabulary or over classes.

    Args:
        model: The model that was called.
        output: Its main output.
    """
    return _holds_token_logits(model, output) or holds_class_logits(model, output)


def divergences(dense: Tensor, sparse: Tensor) -> Tensor:
    """Compute KL(dense || sparse) at each position.

    Args:
        dense: The dense model's logits [..., classes].
        sparse: The masked model's logits, of the same shape.

    Returns:
        The divergences [...], in nats and in fp32.
    """
    log_p, log_q = dense.float().log_softmax(-1), sparse.float().log_softmax(-1)
    return (log_p.exp() * (log_p - log_q).masked_fill(log_p.isneginf(), 0)).sum(-1)


class ScoredTokens(NamedTuple):
    """The positions of an output that are scored, and the tokens that they should predict.

    Attributes:
        kept: True at the scored positions, [batch, tokens]. None if the whole output is scored.
        targets: For a language model, the token that each position should predict, or
            IGNORED_LABEL. [batch, tokens]. None for any other model.
        by_labels: Whether the labels leave out more positions than the padding does.
    """

    kept: Tensor | None
    targets: Tensor | None = None
    by_labels: bool = False

    def among(self, scorable: Tensor) -> "ScoredTokens":
        """Return a copy that keeps a position only if `scorable` [batch, tokens] is True there."""
        if self.kept is None or self.kept.shape != scorable.shape:
            return self  # The output has no token axis.
        return self._replace(kept=self.kept & scorable.to(self.kept.device))


def scored_tokens(model: nn.Module, batch: Batch, output: Tensor) -> ScoredTokens:
    """Decide which positions of an output are scored, and against which targets.

    Padding is never scored. If the labels leave out further positions, those are not scored either.

    Args:
        model: The model that got the batch.
        batch: One batch.
        output: The model's main output. Only its shape and device are read.

    Returns:
        The scored positions, and for a language model their targets.
    """
    non_padding = non_padding_tokens(model, batch, output)
    labels = find_labels(model, batch, output.shape[:2]) if output.dim() >= 3 else None
    is_language_model = _holds_token_logits(model, output)
    if labels is None and not is_language_model:
        return ScoredTokens(non_padding)
    if non_padding is None:
        non_padding = output.new_ones(output.shape[:2], dtype=torch.bool)
    inner, targets = unwrap(model), torch.full_like(non_padding, IGNORED_LABEL, dtype=torch.long)
    labeled = non_padding
    if labels is not None:
        labeled = non_padding & (labels.values != IGNORED_LABEL).to(non_padding.device)
    by_labels = not torch.equal(labeled, non_padding)

    if is_encoder_decoder(inner):
        targets = targets if labels is None else labels.values.to(targets)
    elif is_language_model and is_causal(inner) is not False:
        tokens = input_ids_of(model, batch) if labels is None else labels.values
        if labels is not None and labels.are_next_tokens:
            targets = labels.values.to(targets).where(non_padding, IGNORED_LABEL)
            if is_transformers_model(inner):
                warn(
                    "the labels are the next tokens already, and are scored as such. The model's "
                    "own loss shifts them a second time, so it is wrong for these batches"
                )
        elif labels is not None and labels.are_next_tokens is None and is_causal(inner) is None:
            # Only the model knows what these labels mean, so no position gets a target.
            return ScoredTokens(labeled, targets, by_labels)
        elif tokens is not None and tokens.shape == non_padding.shape:
            targets[:, :-1] = tokens.to(targets)[:, 1:].where(non_padding[:, 1:], IGNORED_LABEL)
        # The scored position is the one that predicts a label, which is the one before that token.
        labeled = non_padding & (targets != IGNORED_LABEL)
    kept = labeled if by_labels else non_padding
    return ScoredTokens(kept, targets if is_language_model else None, by_labels)
