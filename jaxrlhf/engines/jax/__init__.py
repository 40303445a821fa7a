"""The built-in sampler: continuous batching over a paged cache.

The slots are divided into shards, each with a cache of its own. `Sampler.poll` repeats three things:

1. Each shard's `Scheduler` admits waiting jobs. Its `BlockManager` gives them pages, and prefill fills those.
2. The scheduler puts admitted jobs into slots, and `inputs.py` describes them as arrays.
3. `Decoding.decode` takes several steps on the devices. The scheduler then adds the new tokens to the jobs, and frees
   the pages of those that have ended.
"""
