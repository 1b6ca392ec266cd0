"""The server, which answers OpenAI's protocol from an exported folder.

A request goes through these modules:

1. access.py decides whether it may come in, and app.py reads its body.
2. requests.py checks it, and turns it into a `GenerationRequest` for each prompt. tokenizer.py
   makes the prompt, and grammar.py any grammar.
3. scheduler.py lets the requests take turns on one thread, with caches from prefix_cache.py.
4. sequence.py generates the tokens on the back end of model.py. It chooses each with sampling.py,
   and turns it into text, reasoning or a tool call with output.py.
5. responses.py puts the result in OpenAI's form.

reply_formats.py describes how each family of chat templates writes reasoning and tool calls. Only
the transformers back end imports torch.
"""
