"""A prefill process reads prompts, and hands their pages of its KV cache to a decoder.

    python examples/hand_over_pages.py

The model is two layers of attention with random weights. Each process chooses its own pages, and
the keys and values go from the one's pages to the other's.
"""

import math
import multiprocessing

import numpy as np

import rdma_transport as rt

LAYERS, WIDTH, VOCABULARY = 2, 64, 1000
PAGES, PAGE_TOKENS = 64, 16
PROMPTS = [list(range(100, 140)), list(range(7)), list(range(500, 900, 5))]
NEW_TOKENS = 8

random = np.random.default_rng(0)
EMBEDDING, HEAD = random.normal(size=(2, VOCABULARY, WIDTH))
PROJECTIONS = random.normal(size=(LAYERS, 3, WIDTH, WIDTH)) / math.sqrt(WIDTH)


class Cache:
    def __init__(self) -> None:
        # For each token of a page, a key and a value.
        self.layers = [rt.empty((PAGES, PAGE_TOKENS, 2, WIDTH), np.float32) for _ in range(LAYERS)]
        # Scattered, as in a server that has run for a while.
        self.free = np.random.default_rng().permutation(PAGES).tolist()

    def allocate(self, tokens: int) -> list[int]:
        return [self.free.pop() for _ in range(math.ceil(tokens / PAGE_TOKENS))]

    def rows(self, pages: list[int]) -> rt.Tree:
        return rt.Tree([rt.Rows(layer, pages) for layer in self.layers])


def next_token(cache: Cache, pages: list[int], position: int, token: int) -> int:
    """Adds the token to the cache, and attends to all up to it."""
    x = EMBEDDING[token]
    for layer, projection in zip(cache.layers, PROJECTIONS, strict=True):
        query, key, value = projection @ x
        layer[pages[position // PAGE_TOKENS], position % PAGE_TOKENS] = key, value
        past = layer[pages].reshape(-1, 2, WIDTH)[: position + 1]
        weights = np.exp(past[:, 0] @ query / math.sqrt(WIDTH))
        x = weights @ past[:, 1]
        x /= x.std()
    return int(np.argmax(HEAD @ x))


def prefill(address: str) -> None:
    cache = Cache()
    with rt.Endpoint(rank=0, size=1, name="prefill:0") as me:
        decoder = me.connect(address)
        for number, prompt in enumerate(PROMPTS):
            pages = cache.allocate(len(prompt))
            for position, token in enumerate(prompt):
                first = next_token(cache, pages, position, token)
            request = {"number": number, "length": len(prompt), "token": first}
            me.send("request", rt.Tree(request), decoder)
            me.send("pages", cache.rows(pages), decoder)
            cache.free += pages  # They may be written again once `send` has returned.


def decode(me: rt.Endpoint) -> None:
    cache = Cache()
    for _ in PROMPTS:
        arrival = me.irecv("request")  # from whichever prefill process has one
        request = arrival.wait()
        length, tokens = request["length"], [request["token"]]
        pages = cache.allocate(length + NEW_TOKENS)
        filled = pages[: math.ceil(length / PAGE_TOKENS)]
        me.recv("pages", arrival.peer, out=cache.rows(filled))

        for position in range(length, length + NEW_TOKENS - 1):
            tokens.append(next_token(cache, pages, position, tokens[-1]))
        print(f"prompt {request['number']}, in pages {filled}, goes on {tokens}")
        cache.free += pages


def main() -> None:
    with rt.Endpoint(rank=0, size=1, name="decoder:0") as me:
        process = multiprocessing.get_context("spawn").Process(target=prefill, args=[me.listen()])
        process.start()
        decode(me)
        process.join()


if __name__ == "__main__":
    main()
