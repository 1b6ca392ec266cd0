"""Checks the fields of OpenAI's requests, and turns each into `GenerationRequest`s."""

import json
from contextlib import suppress
from itertools import product
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from sparsecal._errors import InputError
from sparsecal._serve.constraints import constrain, parse_replies
from sparsecal._serve.grammar import GrammarCompiler
from sparsecal._serve.model import ServedModel
from sparsecal._serve.sequence import GenerationRequest
from sparsecal._serve.tokenizer import Json, ServedTokenizer

MAX_PROMPTS = 128
# A response that is not streamed is held in memory whole, so its logprobs are limited.
MAX_LOGPROBS = 1_000_000

Penalty = Annotated[float | None, Field(ge=-2, le=2)]
TokenLimit = Annotated[int | None, Field(ge=1)]
Stop = Annotated[str, Field(min_length=1, max_length=256)]
TopLogprobs = Annotated[int | None, Field(ge=0, le=20)]

# These fields change no answer. Any other field that is not understood is refused.
_IGNORED = {
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "verbosity"),
    *("cache_prompt", "id_slot", "n_keep", "timings_per_token", "return_progress"),
    *("reasoning_format", "keep_alive", "num_ctx", "num_gpu", "num_thread"),
}
# With these values, a field asks for nothing.
_DEFAULTS = {
    **dict.fromkeys(["echo", "mirostat", "dry_multiplier", "xtc_probability", "ignore_eos"], 0),
    **dict.fromkeys(["best_of", "typical_p", "tfs_z"], 1),
    **dict.fromkeys(["max_tokens", "seed"], -1),
    "repeat_last_n": 64,
    "modalities": ["text"],
}
# These are the names that llama.cpp and Ollama give to some fields.
_ALIASES = {
    "repeat_penalty": "repetition_penalty",
    "think": "reasoning_effort",
    "n_predict": "max_tokens",
    "num_predict": "max_tokens",
}
_SAMPLING_FIELDS = {
    *("temperature", "top_p", "top_k", "min_p", "seed", "logit_bias"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
}


class FieldError(InputError):
    """A request's field cannot be followed. `param` and `code` go into OpenAI's error object."""

    def __init__(self, param: str, problem: str, code: str | None = None) -> None:
        super().__init__(f"{param}: {problem}")
        self.param, self.code = param, code


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class BaseRequest(BaseModel):
    """The fields that both kinds of request have."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    max_tokens: TokenLimit = None
    max_completion_tokens: TokenLimit = None
    temperature: Annotated[float | None, Field(ge=0, le=2)] = None
    top_p: Annotated[float | None, Field(ge=0, le=1)] = None
    top_k: Annotated[int | None, Field(ge=-1, le=2**31)] = None
    min_p: Annotated[float | None, Field(ge=0, le=1)] = None
    repetition_penalty: Annotated[float | None, Field(ge=0.01, le=100)] = None
    presence_penalty: Penalty = None
    frequency_penalty: Penalty = None
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = None
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=16)] | None = None
    n: Annotated[int, Field(ge=1, le=32)] = 1
    response_format: Json | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @model_validator(mode="before")
    @classmethod
    def _to_standard_fields(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        if isinstance(
            body.get("options"), dict
        ):  # Ollama's clients put the sampling settings here.
            body = body.pop("options") | body
        fields = {
            _ALIASES.get(name, name): value
            for name, value in body.items()
            if value not in (None, "")
        }
        if isinstance(thinks := fields.get("reasoning_effort"), bool):
            fields["reasoning_effort"] = "high" if thinks else "none"
        if answer_format := fields.pop("format", None):  # Ollama's is "json" or a schema.
            schema = {} if answer_format == "json" else {"schema": answer_format}
            fields["response_format"] = {"type": "json_object"} | schema
        return {
            name: value
            for name, value in fields.items()
            if name not in _IGNORED and value != _DEFAULTS.get(name)
        }

    def to_generation(
        self, model: ServedModel, grammars: GrammarCompiler
    ) -> list[GenerationRequest]:
        """Tokenize the prompts and compile any grammar. This is slow, so it needs its own thread.

        Args:
            model: The model.
            grammars: The compiler for its tokenizer.

        Returns:
            One request for each prompt.

        Raises:
            InputError: If the request cannot be followed.
        """
        requests = self._requests(model, grammars)
        if (top := requests[0].logprobs) is not None:
            _ = grammars.vocabulary  # It spells the tokens, and is slow to build at its first use.
            tokens = self.n * sum(request.max_tokens for request in requests)
            if not self.stream and tokens * (top + 1) > MAX_LOGPROBS:
                problem = f"over {MAX_LOGPROBS:,} of them need a stream, or a lower max_tokens"
                raise FieldError("logprobs", problem)
        return requests

    def _requests(self, model: ServedModel, grammars: GrammarCompiler) -> list[GenerationRequest]:
        raise NotImplementedError

    def _request_for(self, model: ServedModel, param: str, prompt: list[int]) -> GenerationRequest:
        """Make the request for one prompt, which came from the field `param`."""
        if len(prompt) >= model.context:
            raise _too_long(model, param, f"{len(prompt):,} tokens")
        if not prompt:
            raise FieldError(param, "it has no tokens")
        limits = (param, prompt, model.vocabulary), ("logit_bias", self.logit_bias, model.outputs)
        for name, tokens, size in limits:
            if not all(0 <= token < size for token in tokens or ()):
                raise FieldError(name, f"a token is outside the model's vocabulary of {size:,}")
        config, room = model.generation_config, model.context - len(prompt)
        default = config.get("max_new_tokens") or config.get("max_length", 0) - len(prompt)
        limit = self.max_completion_tokens or self.max_tokens or (default if default > 0 else room)
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        if stops is None:
            # The folder's stop strings must not cut the JSON short.
            stops = model.stops if self._schema() is None else []
        sampling = model.sampling(**self.model_dump(include=_SAMPLING_FIELDS))
        return GenerationRequest(prompt, sampling, min(limit, room), stops, n=self.n)

    def _schema(self) -> Json | None:
        """Return the schema of `response_format`, or None for free text."""
        match self.response_format:
            case None | {"type": "text"}:
                return None
            case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
                return schema
            case {"type": "json_object", "schema": dict(schema)}:  # This is llama.cpp's form.
                return schema
            case {"type": "json_object"} as plain if len(plain) == 1:
                return {"type": "object"}
        raise FieldError("response_format", "give text, json_object, or json_schema with a schema")


class CompletionRequest(BaseRequest):
    """A request to /v1/completions."""

    prompt: str | list[int] | list[str] | list[list[int]]
    logprobs: TopLogprobs = None

    def _requests(self, model: ServedModel, grammars: GrammarCompiler) -> list[GenerationRequest]:
        prompts: Any = self.prompt
        if isinstance(prompts, str) or not prompts or isinstance(prompts[0], int):
            prompts = [prompts]
        if len(prompts) > MAX_PROMPTS:
            raise FieldError("prompt", f"a request may have up to {MAX_PROMPTS} prompts")
        schema = self._schema()
        constraint = {} if schema is None else constrain(grammars, schema)
        requests = []
        for prompt in prompts:
            if isinstance(prompt, str):
                _check_characters(model, "prompt", prompt)
                prompt = model.tokenizer.encode(prompt, add_special_tokens=True)
            request = self._request_for(model, "prompt", prompt)
            requests.append(request._replace(logprobs=self.logprobs, **constraint))
        return requests


class ChatRequest(BaseRequest):
    """A request to /v1/chat/completions."""

    messages: Annotated[list[Json], Field(min_length=1)]
    logprobs: bool = False
    top_logprobs: TopLogprobs = None
    tools: Annotated[list[Json], Field(max_length=128)] = []
    tool_choice: Literal["none", "auto", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Annotated[str | None, Field(pattern="^[a-z]{1,16}$")] = None
    chat_template_kwargs: Json = {}
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    def _requests(self, model: ServedModel, grammars: GrammarCompiler) -> list[GenerationRequest]:
        if self.top_logprobs and not self.logprobs:
            raise FieldError("top_logprobs", "it needs logprobs to be true")
        tokenizer, functions = model.tokenizer, self._callable_functions()
        messages, options, text = self._render(tokenizer)
        _check_characters(model, "messages", text)
        request = self._request_for(model, "messages", tokenizer.encode_chat(messages, **options))

        is_forced = self.tool_choice != "auto"
        if functions and not is_forced:
            self._check_free_choice(tokenizer, text, functions)
        is_named = isinstance(self.tool_choice, dict)
        request = request._replace(
            is_chat=True,
            continues_message=self.continue_final_message,
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
            one_call=is_named or not self.parallel_tool_calls,
        )
        continued = messages[-1]["content"] if self.continue_final_message else None
        constraints = self._schema(), functions, is_forced, continued
        return [parse_replies(request, tokenizer, grammars, text, *constraints)]

    def _render(self, tokenizer: ServedTokenizer) -> tuple[list[Json], Json, str]:
        """Return the messages and options in a form that the template accepts, and their text.

        Most templates take the arguments of an earlier call as an object, but some as JSON.
        Each knows its own levels of reasoning effort.
        """
        errors = []
        for options, parse_arguments in product(self._template_options(tokenizer), (True, False)):
            messages = [_read_message(message, parse_arguments) for message in self.messages]
            try:
                return messages, options, tokenizer.render_chat(messages, **options)
            except InputError as error:
                errors.append(error)
        raise errors[0]

    def _template_options(self, tokenizer: ServedTokenizer) -> list[Json]:
        """List the arguments for `apply_chat_template` to try, the most faithful first."""
        tokenizer.check_template_variables(self.chat_template_kwargs)
        options: Json = {"tools": self.tools or None}
        options["continue_final_message"] = self.continue_final_message
        options["add_generation_prompt"] = self.add_generation_prompt
        if self.add_generation_prompt is None:
            options["add_generation_prompt"] = not self.continue_final_message
        if (effort := self.reasoning_effort) is None:
            return [options | self.chat_template_kwargs]
        thinks = effort != "none"
        options |= {"enable_thinking": thinks, "thinking": thinks}
        efforts = [
            {"reasoning_effort": effort},
            {"reasoning_effort": "high" if thinks else "low"},
            {},
        ]
        if not thinks and tokenizer.template_mentions("enable_thinking"):
            efforts = [{}]
        return [options | level | self.chat_template_kwargs for level in efforts]

    def _callable_functions(self) -> list[Json]:
        """Return the definitions of the functions that the model may call."""
        functions = list(map(_read_tool, self.tools))
        match self.tool_choice:
            case "none":
                return []
            case "auto":
                return functions
            case {"type": "function", "function": {"name": name}}:
                functions = [function for function in functions if function["name"] == name]
            case dict():
                raise FieldError("tool_choice", "give none, auto, required or one function")
        if not functions:
            raise FieldError("tool_choice", "it asks for a tool that is not among the tools")
        return functions

    @staticmethod
    def _check_free_choice(tokenizer: ServedTokenizer, prompt: str, functions: list[Json]) -> None:
        """Refuse tools that the model cannot see, or whose calls the server could not read."""
        own_fields = (tokenizer.tokenizer.response_template or {}).get("fields", ())
        if not any(function["name"] in prompt for function in functions):
            problem = "this model's chat template does not show it any tools"
        elif tokenizer.call_format is None and "tool_calls" not in own_fields:
            problem = "this server cannot parse the tool calls of this model's chat template"
        else:
            return
        raise FieldError("tools", f"{problem}: set tool_choice to 'required', or name a tool")


def _too_long(model: ServedModel, param: str, size: str) -> FieldError:
    problem = f"{size} leave no room in the context of {model.context:,} tokens (--context)"
    return FieldError(param, problem, "context_length_exceeded")


def _check_characters(model: ServedModel, param: str, text: str) -> None:
    """Refuse a text that is certain to be too long, since tokenizing megabytes takes seconds."""
    if len(text) > 8 * model.context and len(text) > model.context * model.tokenizer.longest_token:
        raise _too_long(model, param, f"{len(text):,} characters")


def _read_tool(tool: Json) -> Json:
    """Return a tool's function, with a schema of its parameters."""
    match tool:
        case {"type": "function", "function": {"name": str()} as function}:
            if isinstance(parameters := function.get("parameters") or {}, dict):
                return function | {"parameters": parameters}
    raise FieldError("tools", "each must be a function, with a name and a schema of its parameters")


def _read_message(message: Json, parse_arguments: bool) -> Json:
    """Return a message as chat templates take it, with its content as one string."""
    message = {name: value for name, value in message.items() if value is not None}
    role, content = message.get("role"), message.get("content", "")
    if role not in ("system", "developer", "user", "assistant", "tool"):
        raise FieldError("messages", "a role is system, developer, user, assistant or tool")
    if isinstance(content, list):
        with suppress(TypeError, KeyError):
            content = "".join(part["text"] for part in content)
    if not isinstance(content, str) or not ("content" in message or role == "assistant"):
        raise FieldError("messages", "each needs a content, and this server reads only text")
    if parse_arguments and "tool_calls" in message:
        # If the arguments are not JSON, the template gets them as they are.
        with suppress(TypeError, KeyError, ValueError, RecursionError):
            message["tool_calls"] = list(map(_with_parsed_arguments, message["tool_calls"]))
    return message | {"role": "system" if role == "developer" else role, "content": content}


def _with_parsed_arguments(call: Json) -> Json:
    arguments = json.loads(call["function"]["arguments"] or "{}")
    return call | {"function": call["function"] | {"arguments": arguments}}
