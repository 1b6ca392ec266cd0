"""OpenAI's requests, and the `Question` that each one asks."""

import json
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from sparsecal._errors import InputError
from sparsecal._serve.answer import Question
from sparsecal._serve.grammar import Grammars, Tool, grammar_of
from sparsecal._serve.model import Model

Penalty = Annotated[float | None, Field(ge=-2, le=2)]
Count = Annotated[int | None, Field(ge=1)]
Stop = Annotated[str, Field(min_length=1, max_length=256)]
Likeliest = Annotated[int | None, Field(ge=0, le=20)]

# Fields that change no answer. Any other that is not understood is refused.
_HARMLESS = {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction"}
_HARMLESS |= {"prompt_cache_key", "prompt_cache_retention", "parallel_tool_calls", "model"}
# And these values ask for nothing.
_IDLE = {"echo": False, "best_of": 1, "suffix": "", "modalities": ["text"]}
_SAMPLING = {"temperature", "top_p", "top_k", "min_p", "seed", "logit_bias"}
_SAMPLING |= {"repetition_penalty", "presence_penalty", "frequency_penalty"}


class BadOption(InputError):
    def __init__(self, option: str, problem: str, code: str | None = None) -> None:
        super().__init__(f"{option}: {problem}")
        self.option, self.code = option, code


class StreamOptions(BaseModel):
    include_usage: bool = False


class Request(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    max_tokens: Count = None
    max_completion_tokens: Count = None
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
    response_format: dict[str, Any] | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        asking = {k: v for k, v in given.items() if v is not None and v != _IDLE.get(k)}
        return {name: value for name, value in asking.items() if name not in _HARMLESS}

    def question(self, model: Model, grammars: Grammars, context: int) -> Question:
        raise NotImplementedError

    def _plain(self, model: Model, option: str, prompt: str | list[int], context: int) -> Question:
        """`option` is the field that the prompt came from."""
        too_long = f"the prompt leaves no room in the context of {context:,} tokens (--context)"
        if isinstance(prompt, str):
            # Tokenizing megabytes would take seconds.
            if len(prompt) > 8 * context and len(prompt) > context * model.text.longest_token:
                raise BadOption(option, too_long, "context_length_exceeded")
            prompt = model.text.encode(prompt, with_special=option == "prompt")
        if len(prompt) >= context:
            raise BadOption(
                option, f"at {len(prompt):,} tokens, {too_long}", "context_length_exceeded"
            )
        if not prompt:
            raise BadOption(option, "it has no tokens")
        size = model.engine.decoder.vocabulary
        for name, tokens in ((option, prompt), ("logit_bias", self.logit_bias or ())):
            if not all(0 <= token < size for token in tokens):
                raise BadOption(name, f"a token is outside the model's vocabulary of {size:,}")
        most = (
            self.max_completion_tokens or self.max_tokens or model.generation.get("max_new_tokens")
        )
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        return Question(
            prompt,
            model.sampling(**self.model_dump(include=_SAMPLING)),
            min(most or context, context - len(prompt)),
            model.stops if stops is None else stops,
            answers=self.n,
        )

    def _schema(self) -> dict[str, Any] | None:
        match self.response_format:
            case None | {"type": "text"}:
                return None
            case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
                return schema
            case {"type": "json_object"} as given if len(given) == 1:
                return {"type": "object"}
        raise BadOption("response_format", "give text, json_object, or json_schema with its schema")

    def _held_to_schema(self, question: Question, grammars: Grammars) -> Question:
        if (schema := self._schema()) is None:
            return question
        return question._replace(
            matcher=grammars.matcher(grammar_of(schema, ()), "response_format")
        )


class CompletionRequest(Request):
    prompt: str | list[int] | list[str] | list[list[int]]
    logprobs: Likeliest = None

    def question(self, model: Model, grammars: Grammars, context: int) -> Question:
        prompt: Any = self.prompt
        if prompt and isinstance(prompt, list) and not isinstance(prompt[0], int):
            if len(prompt) > 1:
                raise BadOption("prompt", "give one prompt in each request")
            prompt = prompt[0]
        question = self._held_to_schema(self._plain(model, "prompt", prompt, context), grammars)
        return question._replace(continues_text=True, logprobs=self.logprobs)


class ChatRequest(Request):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    logprobs: bool = False
    top_logprobs: Likeliest = None
    tools: Annotated[list[dict[str, Any]], Field(max_length=128)] = []
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] = "auto"
    chat_template_kwargs: dict[str, Any] = {}

    def question(self, model: Model, grammars: Grammars, context: int) -> Question:
        if self.top_logprobs and not self.logprobs:
            raise BadOption("top_logprobs", "it needs logprobs to be true")
        messages, tools = list(map(_message, self.messages)), self._callable_tools()
        text = model.text.render(messages, self.tools or None, self.chat_template_kwargs)
        question = self._held_to_schema(self._plain(model, "messages", text, context), grammars)
        question = question._replace(logprobs=(self.top_logprobs or 0) if self.logprobs else None)
        if not tools:
            return question
        question = question._replace(tools=tools)
        if self.tool_choice != "auto":
            return question._replace(matcher=grammars.matcher(grammar_of(None, tools), "tools"))
        if text == model.text.render(messages, None, self.chat_template_kwargs):
            raise BadOption(
                "tools",
                "this model's chat template does not show it any tools, so it cannot choose one: "
                "set tool_choice to 'required', or name a tool",
            )
        if question.matcher:
            either = grammar_of(self._schema(), tools)
            return question._replace(matcher=grammars.matcher(either, "tools"))
        calls = grammar_of(None, tools, after_opener=True)
        return question._replace(call_matcher=grammars.matcher(calls, "tools"))

    def _callable_tools(self) -> list[Tool]:
        tools = list(map(_tool, self.tools))
        match self.tool_choice:
            case "none":
                return []
            case "auto":
                return tools
            case {"type": "function", "function": {"name": name}}:
                tools = [tool for tool in tools if tool.name == name]
            case dict():
                raise BadOption("tool_choice", "give none, auto, required or one function")
        if not tools:
            raise BadOption("tool_choice", "it asks for a tool that is not among the tools")
        return tools


def _tool(given: dict[str, Any]) -> Tool:
    match given:
        case {"type": "function", "function": {"name": str(name), "parameters": dict(parameters)}}:
            return Tool(name, parameters)
        case {"type": "function", "function": {"name": str(name)} as own} if not own.get(
            "parameters"
        ):
            return Tool(name, {"additionalProperties": False})
    raise BadOption("tools", "each must be a function, with a name and a schema of its parameters")


def _message(given: dict[str, Any]) -> dict[str, Any]:
    """As chat templates take it: its content one string, and its calls' arguments objects."""
    message = {name: value for name, value in given.items() if value is not None}
    role, content = message.get("role"), message.get("content", "")
    if role not in ("system", "developer", "user", "assistant", "tool"):
        raise BadOption("messages", "a role is system, developer, user, assistant or tool")
    if isinstance(content, list):
        with suppress(TypeError, KeyError):
            content = "".join(part["text"] for part in content)
    if not isinstance(content, str) or not ("content" in message or role == "assistant"):
        raise BadOption("messages", "each needs a content, and it can only be text")
    try:
        for call in message.get("tool_calls", ()):
            if isinstance(arguments := call["function"]["arguments"], str):
                call["function"]["arguments"] = json.loads(arguments or "{}")
    except (TypeError, KeyError, ValueError, RecursionError):
        raise BadOption("messages", "a tool call needs a function with arguments in JSON") from None
    return message | {"role": "system" if role == "developer" else role, "content": content}
