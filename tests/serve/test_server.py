"""A real server process, through OpenAI's own client."""

import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import openai
import pytest
import torch
from chats import chat_checkpoint, turn
from support import tokens
from transformers import AutoModelForCausalLM, AutoTokenizer

import sparsecal

pytestmark = [pytest.mark.xdist_group("server"), pytest.mark.filterwarnings("ignore:no tokenizer")]
CHAT = [turn("user", "When is high tide?")]
PORTS = {"type": "object", "properties": {"port": {"enum": ["Leith", "Cádiz"]}}}
PORTS |= {"required": ["port"], "additionalProperties": False}
TOOLS = [
    {"type": "function", "function": {"name": n, "parameters": PORTS}} for n in ("tide", "wind")
]
# The program ends with an error if it has loaded torch.
PROGRAM = """
import sys
from sparsecal._cli import run_cli
sys.exit(run_cli(sys.argv[1:]) or "torch" in sys.modules)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    source = chat_checkpoint(tmp_path_factory.mktemp("source"), max_position_embeddings=4096)
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    plan = sparsecal.calibrate(model, tokens(), 0.3, refine=True).plan(dense_prefix="prompt")
    return sparsecal.export_hf(model, plan, tmp_path_factory.mktemp("served"), "int4+")


@contextmanager
def running(folder, *flags, setup="", **variables):
    command = [
        sys.executable,
        "-c",
        setup + PROGRAM,
        "serve",
        folder,
        "--port=0",
        "--threads=1",
        *flags,
    ]
    environment = os.environ | variables
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as server:
        try:
            address = next(line.split()[-1] for line in server.stderr if line.startswith("Serving"))
            direct = openai.DefaultHttpxClient(trust_env=False)
            yield (
                server,
                openai.OpenAI(base_url=address, api_key="k", max_retries=0, http_client=direct),
            )
        finally:
            server.kill()


@pytest.fixture(scope="module")
def client(folder):
    with running(
        folder, "--parallel=3", "--allow-origin=http://localhost:3000", "--allow-host=box.test"
    ) as (_, client):
        yield client


def ask(client, messages=CHAT, more=None, **options):
    options = {"max_tokens": 20, "logit_bias": {2: -100}} | options  # it bans the end token
    return client.chat.completions.create(
        model="any", messages=messages, extra_body=more, **options
    )


def text(client, *given, **options):
    return ask(client, *given, **options).choices[0].message.content


def raw(client, body=b"", method="POST", path="/v1/chat/completions", **headers):
    connection = http.client.HTTPConnection("127.0.0.1", client.base_url.port, timeout=60)
    connection.request(method, path, body, {k.replace("_", "-"): v for k, v in headers.items()})
    return (response := connection.getresponse()).status, json.loads(response.read())


def test_both_routes_give_what_transformers_generates(client, folder):
    model, tokenizer = sparsecal.load_model(folder), AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    new = model.generate(torch.tensor([ids]), max_new_tokens=8, suppress_tokens=[2])[0, len(ids) :]
    chat = ask(client, max_tokens=None, max_completion_tokens=8)
    assert chat.choices[0].message.content == tokenizer.decode(new, skip_special_tokens=True)
    assert (chat.usage.prompt_tokens, chat.usage.completion_tokens) == (len(ids), 8)
    assert chat.choices[0].finish_reason == "length"
    plain = client.completions.create(model="any", prompt=ids, max_tokens=8, logit_bias={2: -100})
    assert plain.choices[0].text == chat.choices[0].message.content
    assert [each.id for each in client.models.list()] == [str(folder)]
    assert raw(client, method="GET", path="/health") == (200, {"status": "ok"})


def test_a_stream_has_the_same_answers_and_usage(client):
    options = {"n": 2, "temperature": 1.5, "seed": 3, "max_tokens": 60}
    whole = ask(client, **options)
    *chunks, last = ask(client, stream=True, stream_options={"include_usage": True}, **options)
    for choice in whole.choices:
        own = [each.choices[0] for each in chunks if each.choices[0].index == choice.index]
        assert "".join(each.delta.content for each in own) == choice.message.content
        assert (own[0].delta.role, own[-1].finish_reason) == ("assistant", "length")
    assert last.usage.completion_tokens == whole.usage.completion_tokens == 120
    assert (
        len({text(client, **options | {"seed": 4}), *(c.message.content for c in whole.choices)})
        == 3
    )


def test_the_end_token_and_a_stop_string_end_an_answer(client):
    ended = ask(client, logit_bias={2: 100})
    assert (ended.choices[0].finish_reason, ended.choices[0].message.content) == ("stop", "")
    letters = {"logit_bias": dict.fromkeys(range(67, 93), 50), "temperature": 1, "seed": 1}
    whole = text(client, **letters)
    stopped = ask(client, stop=["§§", stop := whole[9:12]], **letters)
    assert stopped.choices[0].message.content == whole[: whole.index(stop)]
    assert stopped.choices[0].finish_reason == "stop"


def test_logprobs_are_the_models_own(client, folder):
    ids = [5, 6, 7, 8]
    expected = sparsecal.load_model(folder, dtype="fp32")(
        torch.tensor([ids]), logits_to_keep=1
    ).logits
    found = client.completions.create(model="any", prompt=ids, max_tokens=3, logprobs=2)
    best = expected.log_softmax(-1).max().item()
    assert found.choices[0].logprobs.token_logprobs[0] == pytest.approx(best, abs=0.02)
    choice = ask(
        client, logprobs=True, top_logprobs=3, logit_bias={0: -100, 1: -100, 2: -100}
    ).choices[0]
    spelt = bytes(byte for each in choice.logprobs.content for byte in each.bytes)
    assert spelt.decode(errors="replace") == choice.message.content
    assert {len(each.top_logprobs) for each in choice.logprobs.content} == {3}


def test_a_schema_and_tool_calls(client):
    wanted = {"type": "json_schema", "json_schema": {"name": "port", "schema": PORTS}}
    free = {"max_tokens": 99, "temperature": 1, "logit_bias": None}
    for choice in ask(client, response_format=wanted, n=5, **free).choices:
        assert json.loads(choice.message.content)["port"] in ("Leith", "Cádiz")
        assert choice.finish_reason == "stop"
    named = {"type": "function", "function": {"name": "wind"}}
    for tool_choice, names in (("required", {"tide", "wind"}), (named, {"wind"})):
        choices = ask(client, tools=TOOLS, tool_choice=tool_choice, n=30, seed=1, **free).choices
        assert {each.message.tool_calls[0].function.name for each in choices} == names
        assert {(each.finish_reason, each.message.content) for each in choices} == {
            ("tool_calls", None)
        }
    (call,) = (message := choices[0].message).tool_calls
    assert json.loads(call.function.arguments).keys() == {"port"}
    *_, last = ask(client, tools=TOOLS, tool_choice=named, stream=True, seed=1, **free)
    assert last.choices[0].delta.tool_calls[0].function.arguments == call.function.arguments
    history = [*CHAT, message, {"role": "tool", "tool_call_id": call.id, "content": "noon"}]
    assert (
        ask(client, history, tools=TOOLS, tool_choice="none").choices[0].finish_reason == "length"
    )


def test_an_answer_is_the_same_whatever_was_cached_and_whoever_else_asks(client, folder):
    chats = [[turn("system", "At noon. " * 40), turn("user", f"Tide {at}?")] for at in range(5)]
    for chat in chats:
        chat += [turn("assistant", text(client, chat)), turn("user", "And then?")]
    options = {"temperature": 1, "seed": 7, "logprobs": True}
    with ThreadPoolExecutor(5) as pool:
        together = list(pool.map(lambda chat: ask(client, chat, **options), chats))
    assert all(each.usage.prompt_tokens_details.cached_tokens > 100 for each in together)
    with running(folder) as (_, fresh):
        alone = [ask(fresh, chat, **options) for chat in chats]
    assert alone[0].usage.prompt_tokens_details.cached_tokens == 0
    assert [each.choices for each in together] == [each.choices for each in alone]


@pytest.mark.parametrize(
    ("more", "option"),
    [
        ({"mirostat": 2}, "mirostat"),
        ({"echo": True}, "echo: it is out of scope"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs"),
        ({"tools": TOOLS}, "cannot parse the tool calls"),
        ({"logprobs": True, "top_logprobs": 20, "n": 32, "max_tokens": 4000}, "need a stream"),
        ({"temperature": -1}, "temperature"),
        ({"logit_bias": {"300": 1}}, "logit_bias"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"response_format": {"type": "yaml"}}, "response_format"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "?"}}}},
            "response_format",
        ),
        (
            {"messages": [turn("user", [{"type": "image_url", "image_url": {"url": "x"}}])]},
            "messages",
        ),
        ({"messages": [turn("user", "~" * 5000)]}, "messages"),
        ({"messages": [turn("user", "~" * 3_000_000)]}, "messages"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
    ],
)
def test_what_it_cannot_honour_is_named(client, more, option):
    with pytest.raises(openai.BadRequestError, match=option) as caught:
        ask(client, more=more)
    assert caught.value.type == "invalid_request_error"


def test_broken_large_and_foreign_requests_are_refused(client):
    good = json.dumps({"messages": CHAT, "max_tokens": 1, "user": "me", "echo": False})
    for body in (b"", b"[]", b"\xff", b"[" * 10**5, good.replace("When", "\\ud800")):
        assert raw(client, body)[0] == 400
    assert raw(client, Content_Length=str(10**9))[0] == 413
    assert raw(client, good, Host="example.test")[0] == 403
    assert raw(client, good, Origin="http://localhost:1")[0] == 403
    assert raw(client, good, path="/v1/other")[1]["error"]["message"] == "Not Found"
    assert raw(client, good, Host="localhost")[0] == 200


def test_allowed_pages_and_hosts_get_in(client):
    good = json.dumps({"messages": CHAT, "max_tokens": 1})
    assert raw(client, good, Host="box.test:80", Origin="http://localhost:3000")[0] == 200
    connection = http.client.HTTPConnection("127.0.0.1", client.base_url.port, timeout=60)
    headers = {"Origin": "http://localhost:3000", "Access-Control-Request-Method": "POST"}
    connection.request("OPTIONS", "/v1/chat/completions", headers=headers)
    assert connection.getresponse().headers["Access-Control-Allow-Origin"] == headers["Origin"]


def test_a_list_of_prompts_the_models_card_and_the_routes_that_are_out_of_scope(client):
    options = {"model": "any", "max_tokens": 5, "logit_bias": {2: -100}}
    both = client.completions.create(prompt=["At noon", "When"], n=2, **options)
    alone = [client.completions.create(prompt=p, **options) for p in ("At noon", "When")]
    expected = [answer.choices[0].text for answer in alone for _ in range(2)]
    assert [(choice.index, choice.text) for choice in both.choices] == list(enumerate(expected))
    assert both.usage.prompt_tokens == sum(answer.usage.prompt_tokens for answer in alone)
    assert client.models.retrieve(client.models.list().data[0].id).context_length == 4096
    for path in ("/v1/responses", "/v1/embeddings"):
        assert "out of scope" in raw(client, path=path)[1]["error"]["message"]


def test_a_client_that_does_not_read_is_dropped(folder):
    setup = "from sparsecal._serve import scheduler; scheduler.STALL_SECONDS = 0.2"
    fields = {"prompt": "a", "n": 32, "stream": True, "logprobs": 20, "logit_bias": {2: -100}}
    body = json.dumps(fields)
    with running(folder, "--parallel=1", setup=setup) as (server, client), socket.socket() as link:
        link.connect(("127.0.0.1", client.base_url.port))
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
        link.sendall(f"{head}\r\n\r\n{body}".encode())
        link.recv(1)
        assert text(client)  # This waits for the one place.
        link.close()
        line = next(line for line in server.stderr if "/v1/completions" in line)
    assert int(re.search(r"(\d+) generated", line)[1]) < 32 * 4000 / 2


def test_a_key_a_full_queue_a_hang_up_and_sigterm(folder):
    endless = {"stream": True, "n": 32, "max_tokens": 4000}
    with running(folder, "--parallel=1", SPARSECAL_API_KEY="k") as (server, client):
        with pytest.raises(openai.AuthenticationError):
            ask(client.with_options(api_key="other"))
        next(first := ask(client, **endless))
        waiting = [ask(client, **endless) for _ in range(64)]
        with pytest.raises(openai.APIStatusError, match="busy") as caught:
            ask(client)
        assert caught.value.status_code == 503
        for stream in (*waiting, first):
            stream.close()
        next(last := ask(client.with_options(max_retries=5), stream=True, max_tokens=2000))
        server.send_signal(signal.SIGTERM)
        assert list(last)[-1].choices[0].finish_reason == "length"
        assert server.wait(60) == 0 and (log := server.stderr.read()).endswith("Stopped.\n")
    assert "tide" not in log and "POST /v1/chat/completions 401" in log
    assert re.search(r"200, \d+ prompt tokens .*, 2000 generated, first token after", log)


def test_what_it_cannot_serve_gets_a_clear_message(cli, folder, tmp_path):
    for flags, cause in (
        ([tmp_path], "not an exported folder"),
        ([folder, "--allow-origin", "localhost:3000"], "needs a scheme"),
        ([folder, "--context", 5000], "longer than the model allows"),
        ([folder, "--host", "0.0.0.0"], "--api-key"),
    ):
        status, _, err = cli("serve", *flags)
        assert status == 2 and cause in err


def test_generate_takes_the_engine_and_gives_what_transformers_does(cli, folder):
    flags = ["generate", folder, "--chat", "-p", "When?", "--max-new-tokens", "8", "--json"]
    alone = json.loads(subprocess.check_output([sys.executable, "-c", PROGRAM, *flags]))
    expected = json.loads(cli(*flags, "--dtype", "bf16")[1])
    assert (alone["text"], alone["tokens"]) == (expected["text"], expected["tokens"])
    assert alone["sparsity"] == pytest.approx(expected["sparsity"], abs=0.01)
