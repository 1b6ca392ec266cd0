"""Tests of models and batches in the forms of TRL, sentence-transformers and Lightning."""

import pytest
import torch
from support import assert_close, counts, padded, tiny, tokens
from torch import nn

import sparsecal
from sparsecal import InputError, SparsecalWarning, calibrate, evaluate, sparsify


def packed(rows, pad, counts_through):
    """Pack documents into rows, as TRL does, with position ids and no attention mask.

    Depending on its release, TRL counts positions through the padding, or leaves them at 0.
    """
    length = max(sum(map(len, row)) for row in rows)
    ids, positions = torch.full((len(rows), length), pad), torch.zeros(len(rows), length).long()
    for index, row in enumerate(rows):
        used = sum(map(len, row))
        ids[index, :used] = torch.cat(row)
        positions[index, :used] = torch.cat([torch.arange(len(document)) for document in row])
        if counts_through:
            positions[index, used:] = torch.arange(length - used)
    return {"input_ids": ids, "position_ids": positions, "use_cache": False}


@pytest.mark.parametrize("counts_through", [True, False])
@pytest.mark.parametrize(("pad", "short"), [(0, 5), (0, 20), (2, 20), (50, 5)])
def test_the_padding_of_packed_rows_is_neither_counted_nor_scored(pad, short, counts_through):
    model, (first, second) = tiny("llama"), tokens()[0]
    second[short - 1] = pad  # A document may end with the padding token.
    rows = [[first[:12], first[12:21]], [second[:short]]]
    batch, apart = packed(rows, pad, counts_through), [d[None] for row in rows for d in row]
    assert_close(result := calibrate(model, [batch]), calibrate(model, apart))
    together, alone = evaluate(model, result, [batch]), evaluate(model, result, apart)
    assert (together.tokens, together.kl) == (alone.tokens, pytest.approx(alone.kl))


class Encoder(nn.Module):
    """A sentence-transformers module. It skips its model's hooks, and writes into its input."""

    def __init__(self):
        super().__init__()
        self.model = tiny("bert").bert

    def forward(self, features):
        ids, mask = features["input_ids"], features["attention_mask"]
        features["token_embeddings"] = self.model.forward(ids, mask).last_hidden_state
        features["sentence_embedding"] = features["token_embeddings"][:, 0]
        return features


class Pair(nn.Module):
    """A model that encodes a query and a document with the same encoder."""

    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, query, document):
        return self.encoder(query), self.encoder(document)


def test_a_mask_inside_a_dict_of_features_is_followed():
    model, (long, other) = nn.Sequential(Encoder()), tokens()[0]
    texts = [long, other[:5]]
    expected = calibrate(model, [(padded([text]),) for text in texts])
    assert_close(calibrate(model, [(padded(texts),)]), expected)
    pair = calibrate(Pair(model), [(padded(texts), padded(texts[::-1]))])
    assert list(counts(pair).values()) == [2 * count for count in counts(expected).values()]


@pytest.mark.parametrize("container", [dict, "BatchEncoding"])
def test_an_output_that_is_written_into_the_batch_is_scored(container):
    import transformers

    model, features = Encoder(), padded(list(tokens()[0]))
    result = calibrate(model, [(features,)])
    container = getattr(transformers, container) if isinstance(container, str) else container
    dense = model(dict(features))["sentence_embedding"]
    with sparsify(model, result):
        masked = model(dict(features))["sentence_embedding"]
    scores = evaluate(model, result, [(container(features),)])
    assert scores.output_error == pytest.approx(((masked - dense).norm() / dense.norm()).item())
    assert scores.cosine == pytest.approx(torch.cosine_similarity(dense, masked).mean().item())
    assert scores.cosine < 0.999 and scores.kl is None and len(features) == 2


def test_a_model_that_overwrites_its_input_gets_it_whole_in_each_call():
    model, x = nn.Sequential(nn.SiLU(inplace=True), nn.Linear(16, 8)), torch.randn(300, 16)
    assert evaluate(model, {"1": 0.0}, [x]).output_error == 0


class Classifier(nn.Module):
    """A plain classifier, whose last layer has torchvision's name."""

    def __init__(self):
        super().__init__()
        self.body, self.fc = nn.Linear(16, 24), nn.Linear(24, 5)

    def forward(self, x):
        return self.fc(self.body(x).tanh())


@pytest.mark.parametrize("family", ["vit", "plain"])
def test_a_classifier_gets_the_kl_and_agreement_of_its_classes(family):
    model = tiny("vit", num_labels=5) if family == "vit" else Classifier()
    x = torch.randn(60, *(3, 16, 16) if family == "vit" else [16])
    result = calibrate(model, x.split(15), allocate="sensitivity")  # This needs no loss.
    with sparsify(model, result):
        masked = model(x)
    p, q = (getattr(y, "logits", y).log_softmax(-1) for y in (model(x), masked))
    scores = evaluate(model, result, x.split(25))
    assert scores.kl == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), rel=1e-3)
    assert scores.top1_agreement == pytest.approx(
        (p.argmax(1) == q.argmax(1)).float().mean().item()
    )
    assert scores.output_error and scores.perplexity is scores.cosine is None


def test_a_regression_has_no_kl():
    model, x = tiny("vit", num_labels=5, problem_type="regression"), torch.randn(9, 3, 16, 16)
    assert evaluate(model, calibrate(model, [x]), [x]).kl is None


class Wrapper(nn.Module):
    """A module that holds a model under the attribute `name`, and optionally a `value` head."""

    def __init__(self, name, model, **others):
        super().__init__()
        self.name = name
        for key, module in {name: model, **others}.items():
            self.add_module(key, module)

    def forward(self, input_ids):
        output = self.get_submodule(self.name)(input_ids)
        if hasattr(self, "value"):
            self.value(output.logits)
        return output


def logits(model, source):
    """Return the model's logits under the masks of `source`."""
    with sparsify(model, source):
        return model(tokens()[0]).logits


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", ["result", "plan", "thresholds"])
@pytest.mark.parametrize("name", ["net", "model"])
def test_a_run_applies_inside_a_wrapper_and_the_reverse(name, form):
    def made_on(model):
        result = calibrate(model, tokens(8))
        return result if form == "result" else getattr(result, form)()

    bare = tiny("llama")
    wrapper, expected = Wrapper(name, bare), logits(bare, made_on(bare))
    with_head = Wrapper(name, bare, value=nn.Linear(97, 1))
    for model, source in (
        (bare, wrapper),
        (wrapper, bare),
        (Wrapper("student", bare), wrapper),
        (bare, with_head),
        (with_head, bare),
    ):
        assert torch.equal(logits(model, made_on(source)), expected)


def test_other_weights_are_noticed_under_other_names():
    result = calibrate(Wrapper("net", model := tiny("llama")), tokens())
    with torch.no_grad():
        model.model.norm.weight.mul_(1.1)
    with pytest.warns(SparsecalWarning, match="other weights"):
        sparsify(model, result).remove()


def test_two_models_that_fit_alike_are_refused():
    bare = tiny("llama")
    both = Wrapper("student", bare, teacher=tiny("llama", seed=1))
    with pytest.raises(InputError, match=r"several ways .*student.*teacher"):
        sparsify(both, calibrate(bare, tokens()))


def test_a_sweep_takes_a_dense_prefix():
    model, batches = tiny("llama"), tokens()
    result = calibrate(model, batches, 0.3)
    for prefix in (4, "prompt"):
        frame = sparsecal.sweep(model, result, batches, [0.3], dense_prefix=prefix)
        assert frame["kl"].item() == evaluate(model, result, batches, dense_prefix=prefix).kl
    with pytest.raises(InputError, match="contradicts"):
        sparsecal.sweep(model, result.plan(), batches, [0.3], dense_prefix=4)
