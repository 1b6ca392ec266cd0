"""Which KV entries the prefix cache reuses, and what it drops."""

from types import SimpleNamespace

from sparsecal._serve.prefix_cache import PrefixCache


class Cache:
    def __init__(self, tokens=0):
        self.tokens = self.capacity = tokens

    def reusable_length(self, tokens):
        return min(tokens, self.tokens)

    def trim(self, tokens):
        self.tokens = min(tokens, self.tokens)

    def copy(self, tokens):
        return Cache(tokens)


def test_only_prefilled_tokens_are_reused_and_memory_is_bounded():
    model = SimpleNamespace(backend=SimpleNamespace(new_cache=Cache), reuses_prefixes=True)
    model.block_size = 1
    prefixes = PrefixCache(model, max_kept=3, max_tokens=100)

    def answer(prompt, reply):
        cached = (conversation := prefixes.open(prompt)).cache.tokens
        conversation.cache = Cache(len(prompt + reply))
        prefixes.close(conversation, reply)
        prefixes.evict()
        return cached

    first = list(range(30))
    assert answer(first, [7, 7]) == 0 and prefixes.newest_incomplete().missing_tokens == [7, 7]
    assert answer([*first, 7, 7, 8], [9]) == 30  # The reply had not been prefilled yet.
    prefixes.newest_incomplete().cache.tokens += 1
    assert answer([*first[:10], *[99] * 20], [1]) == 10
    assert answer([*first, 7, 7, 8, 9, 5], [1]) == 34  # The branch has left it whole.
    assert answer([50] * 90, [1]) == 0 and answer(first, [1]) == 0


def test_only_whole_blocks_are_kept_and_reused():
    model = SimpleNamespace(backend=SimpleNamespace(new_cache=Cache), reuses_prefixes=True)
    model.block_size = 8
    prefixes, prompt = PrefixCache(model, max_kept=3, max_tokens=100), list(range(30))
    (conversation := prefixes.open(prompt)).cache = Cache(35)
    prefixes.close(conversation, [7] * 5)
    assert prefixes.newest_incomplete().missing_tokens == [*range(24, 30), 7, 7]
    assert prefixes.open(prompt[:22]).cache.tokens == 16
