"""Which back end runs a folder, and the transformers back end against `generate`."""

import json

import pytest
import torch
from chats import chat_checkpoint, chat_tokenizer
from support import tiny, tokens
from transformers import AutoModelForCausalLM

import sparsecal
from sparsecal._cli.serve_command import _open_model
from sparsecal._serve.model import wrap_transformers
from sparsecal._serve.sampling import SamplingParams
from sparsecal._serve.sequence import GenerationRequest, generate_tokens
from sparsecal._serve.tokenizer import ServedTokenizer

pytestmark = pytest.mark.filterwarnings("ignore:decoding layer by layer")
PROMPT = tokens(1, 1, 13)[0][0].tolist()
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 16}


def greedy(model, cache, chunk=None, n=1):
    request = GenerationRequest(PROMPT, SamplingParams(0), 8, [], n=n)
    deltas = generate_tokens(model, request, cache, chunk and (lambda: chunk))
    return [delta.token for delta in deltas if delta]


def expected_tokens(model):
    return model.generate(torch.tensor([PROMPT]), max_new_tokens=8)[0, len(PROMPT) :].tolist()


def longrope_model():
    size = (config := tiny("llama").config).hidden_size // config.num_attention_heads // 2
    rope = LONGROPE | {"short_factor": [1.0] * size, "long_factor": [9.0] * size}
    return tiny("phi3", original_max_position_embeddings=16, rope_parameters=rope)


@pytest.mark.parametrize(
    ("make", "reuses_prefixes"),
    [
        (lambda: tiny("gpt2"), True),
        (lambda: tiny("llama"), True),
        (lambda: tiny("mistral", sliding_window=5), True),
        (lambda: tiny("mamba"), False),
        (longrope_model, False),
    ],
)
def test_the_transformers_back_end_decodes_as_generate_does(make, reuses_prefixes):
    model = make()
    model.generation_config.eos_token_id = []
    plan = sparsecal.calibrate(model, tokens(), 0.6).plan(dense_prefix="prompt")
    with sparsecal.sparsify(model, plan, kernels=True):
        served = wrap_transformers(model, ServedTokenizer(chat_tokenizer()))
        model.generation_config.eos_token_id = None
        expected, cache = expected_tokens(model), served.backend.new_cache()
        assert served.reuses_prefixes is reuses_prefixes
        assert greedy(served, cache, n=2) == 2 * expected
        if reuses_prefixes:
            # In both cases, the prompt's last chunk is a single token, which must stay dense.
            assert greedy(served, served.backend.new_cache(), chunk=4) == expected
            assert greedy(served, cache.copy(len(PROMPT) - 1)) == expected


def test_a_folder_that_the_engine_does_not_match_goes_to_transformers(tmp_path, capsys):
    model = AutoModelForCausalLM.from_pretrained(chat_checkpoint(tmp_path / "source"))
    folder = sparsecal.export_hf(model, sparsecal.calibrate(model, tokens()), tmp_path / "out")

    def back_end(path):
        capsys.readouterr()
        served = _open_model(path, None, None, False)
        new_tokens = greedy(served, served.backend.new_cache())
        assert new_tokens == expected_tokens(sparsecal.load_model(path, device="cpu"))
        return next(line for line in capsys.readouterr().err.splitlines() if "Back end" in line)

    def edit(name, change):
        contents = json.loads((folder / name).read_text())
        (folder / name).write_text(json.dumps(change(contents)))

    assert "sparsecal's engine" in back_end(folder)
    sparsecal.load_model(folder).save_pretrained(tmp_path / "saved")
    assert "transformers on cpu, because the folder has no" in back_end(tmp_path / "saved")
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}
    edit("config.json", lambda config: config | {"rope_parameters": yarn})
    assert "does not describe the model in config.json" in back_end(folder)
    edit("engine.json", lambda engine: engine | {"version": 1, "config": None})
    assert "does not describe the model in config.json" in back_end(folder)


def test_generate_follows_the_settings_that_the_sampler_lacks(cli, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(chat_checkpoint(tmp_path / "source"))
    model.generation_config.suppress_tokens = [token for token in range(300) if token != 70]
    result = sparsecal.calibrate(model, tokens())
    folder = sparsecal.export_hf(model, result, tmp_path / "out", "int8")
    status, out, err = cli("generate", folder, "-p", "When?", "--max-new-tokens", 4, "--json")
    assert status == 0, err
    assert json.loads(out)["text"] == chat_tokenizer().decode([70] * 4)
