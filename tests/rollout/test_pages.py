"""What the sampler stores, shares and computes again."""

import dataclasses
import itertools
import random

import numpy as np
import pytest

from benchmarks.sampling import complete, seeded_requests
from jaxrlhf import config
from jaxrlhf.engines.engine import Request
from jaxrlhf.engines.jax.cache import Tokens, reads_of
from jaxrlhf.engines.jax.decoding import Sampled
from jaxrlhf.engines.jax.pages import PagePool
from jaxrlhf.rollout.group import shared_length
from tests.agents.helpers import Echo
from tests.rollout.helpers import make
from tests.tiny import VOCAB

pytestmark = pytest.mark.usefixtures("few_devices")


def test_a_free_page_can_be_found_until_nothing_emptier_is_left():
    pool = PagePool(3)
    first, second, own = pool.take(b"a"), pool.take(b"b"), pool.take()
    assert pool.take(b"a") == first and pool.free == 0
    for page in (second, first, own):
        pool.release(page)
    assert pool.free == 2 and pool.is_held(b"a") and not pool.is_held(b"b")
    assert pool.take() == own and pool.has(b"b")
    assert pool.take(b"c") == second and not pool.has(b"b")


def test_a_group_shares_all_that_its_prompts_have_in_common_but_a_last_token():
    assert shared_length([[1, 2, 3]] * 2) == 2 and shared_length([[1, 2, 3]]) == 0
    assert shared_length([[1, 2, 3], [1, 5, 6]]) == 1 and shared_length([]) == 0


@pytest.mark.parametrize("model", ["llama", "qwen3_5"])
def test_a_common_prefix_is_computed_once_and_neither_that_nor_a_late_start_changes_a_bit(zoo, model):
    system = np.random.default_rng(0).integers(VOCAB, size=70).tolist()
    prompts = [system + [question] * 5 for question in range(4) for _ in range(2)]
    sampler, _ = make(
        zoo(model), [], samples=8, longest=75, samples_per_prompt=2, environment=Echo, max_episode_tokens=20
    )
    requests = seeded_requests(sampler, prompts, 1.0, 0)
    together = complete(sampler, requests)
    # Two pages of 32 are common. Recurrent layers keep a state where the second prompt parts from the first.
    assert sampler.take_metrics()["perf/prefilled_tokens"] == 64 * (2 if model == "qwen3_5" else 1) + 4 * 10
    assert [complete(sampler, [request])[0] for request in requests[::3]] == together[::3]

    sampler.submit(requests[5:])
    found = sampler.poll()
    assert not found  # They are still decoding when the others join.
    sampler.submit(requests[4::-1])
    while len(found) < len(requests):
        found |= sampler.poll()
    assert [found[request] for request in requests] == together


class Ledger:
    """In place of the devices. A page's entry names the tokens up to it, and each read is checked against that."""

    def __init__(self, decoding):
        self.decoding, self.sequences = decoding, {}
        self.pools = [np.zeros((pool.pages, decoding.cache_shape.page), np.int64) for pool in decoding.pools]
        self.states = np.zeros(decoding.cache_shape.states, np.int64)

    def take_token(self, rows, row, position, token):
        """Gives a hash of all tokens so far, by way of the last one's."""
        tokens = Tokens(None, np.full((len(rows.shared), 1), position), np.arange(len(rows.shared))[:, None] == row)
        for number, (shape, pool) in enumerate(zip(self.decoding.pools, self.pools, strict=True)):
            own, shared = reads_of(self.decoding.cache_shape, number, shape.window, rows, tokens)
            group, place = divmod(rows.members[row], rows.groups.shape[1])
            seen = pool[shared.pages[group]].ravel()[shared.starts[group, place] : shared.ends[group, place]].tolist()
            seen = seen if rows.members[row] >= 0 else []
            seen += pool[own.pages[row]].ravel()[own.starts[row, 0] : own.ends[row, 0] - 1].tolist()
            assert len(seen) == min(position, (shape.window or 9999) - 1)
            assert all(self.sequences[later][0] == earlier for earlier, later in itertools.pairwise(seen))
            before = seen[-1] if seen else 0
            self.sequences[key := hash((before, int(token))) or 1] = before, token
            page, offset = divmod(own.ends[row, 0] - 1, self.decoding.cache_shape.page)
            pool[own.pages[row, page], offset] = key
        return before, key

    def run(self, rows, row, start, tokens):
        source, (before, key) = rows.source_states[row], self.take_token(rows, row, start, next(tokens))
        if self.decoding.network.architecture.is_recurrent:
            assert before == (self.states[source] if source >= 0 else 0)
        while True:
            self.states[rows.target_states[row]] = key
            yield key
            start += 1
            key = self.take_token(rows, row, start, next(tokens))[1]

    def prefill(self, _weights, _cache, rows, tokens):
        rows, tokens = (type(x)(*(array[0] for array in x)) for x in (rows, tokens))
        for row in np.flatnonzero(tokens.active[:, 0]):
            keys = self.run(rows, row, tokens.positions[row, 0], iter(tokens.ids[row]))
            for _ in range(tokens.active[row].sum()):
                next(keys)

    def decode(self, _weights, _cache, rows, slots, _stop_at_active):
        rows, steps = type(rows)(*(array[0] for array in rows)), self.decoding.cache_shape.steps
        lengths, ids = np.minimum(slots.room, steps), np.zeros((*slots.room.shape, steps), int)
        for row in np.flatnonzero(lengths[0]):
            tokens = [slots.token[0, row]]
            keys = self.run(rows, row, slots.position[0, row], iter(tokens))
            for step in range(lengths[0, row]):
                tokens.append(next_token(next(keys), slots.seed[0, row, 1]))
                ids[0, row, step] = tokens[-1]
        return None, Sampled(lengths, ids, np.zeros(ids.shape))


def next_token(key, seed):
    return hash((key, int(seed))) % 3


def expected_ids(request):
    key, ids = 0, []
    for token in request.prompt:
        key = hash((key, token)) or 1
    while len(ids) < request.limit:
        ids.append(next_token(key, request.seed))
        key = hash((key, ids[-1])) or 1
    return ids


@pytest.mark.parametrize("model", ["llama", "gemma3", "qwen3_5"])
@pytest.mark.parametrize("cache_tokens", [1, 400, None])
def test_whatever_is_shared_evicted_or_reused_each_token_reads_its_own_past(zoo, model, cache_tokens):
    engine, rng = config.JaxSampler(slots=6, cache_tokens=cache_tokens), random.Random(0)
    options = {"environment": Echo, "max_episode_tokens": 150, "max_new_tokens": 60, "samples_per_prompt": 3}
    sampler, _ = make(zoo(model), [], samples=12, longest=80, engine=engine, **options)
    ledger = Ledger(sampler.decoding)
    sampler.run.lay_out.stand_in = sampler.run.empty.stand_in = lambda *_: None
    sampler.run.prefill.stand_in = ledger.prefill
    [decode] = sampler.run.decode.values()
    decode.stand_in = ledger.decode

    system, waiting = rng.choices(range(3), k=80), []
    for group in range(10):
        prompt = system[: rng.choice([0, 32, 64, 70])] + rng.choices(range(3), k=rng.choice([1, 2, 10]))
        size = rng.randint(1, 4)
        common = {"shared": shared_length([prompt] * size), "has_turns": True}
        for number in range(size):
            waiting.append(Request(prompt, number % 3, 1.0, rng.randint(1, 60), episode=4 * group + number, **common))
    under_way = 0
    while waiting or under_way:
        count = rng.randint(0, 8)
        sampler.submit(waiting[:count])
        under_way, waiting = under_way + len(waiting[:count]), waiting[count:]
        for request, result in sampler.poll().items():
            assert result.ids == expected_ids(request)
            under_way -= 1
            prompt = [*request.prompt, *result.ids, *rng.choices(range(3), k=rng.randint(1, 20))]
            if len(prompt) < 170:
                waiting.append(dataclasses.replace(request, prompt=prompt, limit=rng.randint(1, 60)))
    [blocks] = [shard._blocks for shard in sampler._shards]
    assert [pool.free for pool in blocks.pools] == [pool.pages for pool in sampler.decoding.pools]
    assert not blocks._states or blocks._states.free == sampler.decoding.cache_shape.states
