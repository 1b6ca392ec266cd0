"""Decides how a request's answers are parsed, and which grammar and which checks apply to them."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from sparsecal._errors import InputError
from sparsecal._serve.grammar import GrammarCompiler, Tool
from sparsecal._serve.output import ReplyFormat, ToolCall
from sparsecal._serve.reply_formats import BARE_JSON, CallFormat, ReasoningFormat, response_template
from sparsecal._serve.schemas import Schema, check_answer
from sparsecal._serve.sequence import GenerationRequest
from sparsecal._serve.tokenizer import Json, ServedTokenizer

# Reading a schema raises one of these if a keyword has a value of the wrong type.
_MALFORMED = TypeError, AttributeError, LookupError, ValueError


def parse_replies(
    request: GenerationRequest,
    tokenizer: ServedTokenizer,
    grammars: GrammarCompiler,
    prompt: str,
    schema: Json | None,
    functions: list[Json],
    is_forced: bool,
    continued: str | None,
) -> GenerationRequest:
    """Give a chat's request its reply format, and a grammar if it needs one.

    Args:
        request: The request so far.
        tokenizer: The model's tokenizer.
        grammars: The compiler for that tokenizer.
        prompt: The prompt as text.
        schema: The schema of `response_format`, if there is one.
        functions: The functions that the model may call.
        is_forced: Whether it must call one of them.
        continued: The text of the message that the answer continues, if it does.

    Returns:
        The completed request.
    """
    reasoning, prefix, is_open = tokenizer.reasoning_format, [], False
    if reasoning and _is_reasoning_open(reasoning, prompt, continued or ""):
        prefix, is_open = tokenizer.encode(reasoning.opener), True
    form = (tokenizer.call_format or BARE_JSON) if functions else None
    template, call_body = response_template(reasoning, form), form.body if form else None
    needs_types = form is not None and form.arguments == "xml"

    is_strict = any(function.get("strict") for function in functions)
    if schema is not None or (functions and (is_forced or is_strict)):
        if continued is not None:
            raise InputError(
                "continue_final_message does not combine with a schema or a forced call"
            )
        if functions and not is_forced and form is BARE_JSON:
            raise InputError("tools: this model's calls cannot be held to a schema, unless forced")
        if reasoning and prompt.rstrip().endswith(reasoning.closer):
            reasoning = None  # The template has turned the reasoning off.
        calls = functions, form, is_forced, not request.one_call
        request = request._replace(**constrain(grammars, schema, *calls, reasoning, is_open))
    elif own_template := tokenizer.tokenizer.response_template:
        fields = own_template["fields"]
        if "tool_calls" in fields or not functions:
            kept = {name: fields[name] for name in fields if functions or name != "tool_calls"}
            template, prefix = own_template | {"fields": kept}, request.prompt
            call_body, needs_types = None, True
    if template is None:
        return request
    tools = list(map(_with_stated_types, functions)) if needs_types else []
    return request._replace(reply_format=ReplyFormat(template, prefix, tools, call_body))


def _is_reasoning_open(reasoning: ReasoningFormat, prompt: str, continued: str) -> bool:
    """Say whether the template, or the message that is continued, has left the reasoning open."""
    opener = reasoning.opener.strip()
    has_begun = continued.lstrip().startswith(opener) and reasoning.closer not in continued
    return has_begun or prompt.rstrip().endswith(opener)


def _with_stated_types(function: Json) -> Json:
    """Return a tool as the response parser needs it. An invalid schema is left as it is."""
    with suppress(InputError, *_MALFORMED):
        return {"function": function | {"parameters": _to_tool(function).parameters.flattened()}}
    return {"function": function}


def constrain(
    grammars: GrammarCompiler,
    schema: Json | None,
    functions: Sequence[Json] = (),
    form: CallFormat | None = None,
    is_forced: bool = False,
    several: bool = True,
    reasoning: ReasoningFormat | None = None,
    is_open: bool = False,
) -> dict[str, Any]:
    """Compile the grammar and the validators of a request.

    Args:
        grammars: The compiler for the model's tokenizer.
        schema: The schema that an answer without calls must fit, or None for free text.
        functions: The functions that the model may call.
        form: How it writes their calls.
        is_forced: Whether it must call one of them.
        several: Whether it may make more than one call.
        reasoning: The markers of any reasoning that may come first.
        is_open: Whether the prompt has opened that reasoning.

    Returns:
        The fields `matcher` and `check` of a `GenerationRequest`.

    Raises:
        InputError: If a schema cannot be followed.
    """
    writer, answers, content_validator = grammars.writer(), [], None
    must_call = is_forced and bool(functions)
    if schema is not None and not must_call:
        content_validator = Schema(schema, "response_format").validator()
        answers.append(writer.json(schema))
    tools = list(map(_to_tool, functions))
    validators = {tool.name: tool.parameters.validator() for tool in tools if tool.is_strict}
    if form:
        try:
            answers.append(writer.calls(form, tools, several, not must_call and schema is None))
        except InputError:
            raise
        except _MALFORMED as error:
            raise InputError(f"tools has a schema that is not valid: {error}") from error

    def check(content: str, calls: list[ToolCall]) -> None:
        for call in calls:
            if call.name in validators:
                check_answer(validators[call.name], call.arguments, f"the tool {call.name}")
        if must_call and not calls:
            raise InputError("the answer ended before the call that tool_choice asks for")
        if content_validator and not calls:
            check_answer(content_validator, content, "response_format")

    owner = "one of the tools" if tools else "response_format"
    grammar = writer.grammar(answers, reasoning, is_open)
    return {"matcher": grammars.compile(grammar, owner), "check": check}


def _to_tool(function: Json) -> Tool:
    name = function["name"]
    return Tool(
        name, Schema(function["parameters"], f"the tool {name}"), bool(function.get("strict"))
    )
