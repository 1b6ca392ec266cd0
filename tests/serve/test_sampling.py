"""The sampler, against transformers' logits processors."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from sparsecal._serve.sampling import Sampler, SamplingParams


@given(
    st.sampled_from([0.3, 1.0, 1.9]),
    st.sampled_from([0, 1, 40, 3000, 9999]),
    st.sampled_from([1.0, 0.999, 0.9, 0.2]),
    st.sampled_from([0.0, 0.05]),
    st.integers(0, 9),
)
def test_the_probabilities_are_those_of_transformers(temperature, top_k, top_p, min_p, seed):
    logits = torch.randn(1, 5000, generator=torch.Generator().manual_seed(seed)) * 3
    prompt, steps = logits.topk(9).indices, [transformers.RepetitionPenaltyLogitsProcessor(1.3)]
    steps += [transformers.TemperatureLogitsWarper(temperature)]
    steps += [transformers.TopKLogitsWarper(top_k)] if top_k else []
    steps += [transformers.TopPLogitsWarper(top_p), transformers.MinPLogitsWarper(min_p)]
    expected = transformers.LogitsProcessorList(steps)(prompt, logits.double()).softmax(-1)[0]
    sampler = Sampler(SamplingParams(temperature, top_k, top_p, min_p, 1.3), prompt[0].tolist())
    scores = sampler.apply_penalties(logits[0].numpy())
    tokens, kept = sampler.apply_filters(scores, float(scores.max()))
    weights = kept if tokens is None else np.bincount(tokens, kept, 5000)
    assert np.abs(weights / weights.sum() - expected.numpy()).sum() < 1e-4


@pytest.mark.parametrize("top_k", [0, 5])
def test_draws_follow_the_probabilities(top_k):
    logits = np.full(1000, -np.inf, np.float32)
    logits[places := [0, 255, 256, 700, 999]] = np.log(probabilities := [0.1, 0.4, 0.05, 0.25, 0.2])
    sampler = Sampler(SamplingParams(top_k=top_k, seed=0), [])
    counts = np.bincount([sampler.choose(logits) for _ in range(5000)])
    assert counts[places].sum() == 5000 and counts[places] / 5000 == pytest.approx(
        probabilities, abs=0.02
    )
    with pytest.raises(ArithmeticError):
        sampler.choose(logits + np.nan)


def test_openais_penalties_count_only_the_answer():
    def chosen(**penalty):
        sampler = Sampler(SamplingParams(0, **penalty), [0] * 9)
        return [sampler.choose(np.float32([2.5, 0, 2.4])) for _ in range(7)]

    assert chosen(presence_penalty=1) == [0, 2, 0, 0, 0, 0, 0]
    assert chosen(frequency_penalty=1) == [0, 2, 0, 2, 0, 2, 1]
