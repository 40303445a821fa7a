"""The built-in sampler: continuous batching over a paged cache.

A *job* is a request in the sampler. A *slot* is a place in the decoding batch, and holds one job. A *row* is a slot
when decoding, and a chunk of a job's tokens in prefill. A *shard* is the slots and the cache of one part of the mesh.
The cache is in *pages* of equally many tokens, with a *pool* of pages for each size of attention window. Slots whose
prompts have the same pages are *readers* of one group, and read those pages together. In *lockstep*, results are given
in the order of their lengths, so that a run with extra prompts repeats exactly.

An episode awaits `JaxEngine.sample`, which leaves its request in an inbox. `GroupQueue.take` calls `JaxEngine.advance`,
which submits the inbox, polls, and has the event loop give the episodes their results. A *call* is one run of the
decoding program, and takes several *steps* of one token each. `Sampler.poll` repeats three things:

1. Each shard's `Scheduler` admits waiting jobs. Its `BlockManager` gives them pages, and prefill fills those.
2. The scheduler puts admitted jobs into slots, and `inputs.py` describes them as arrays.
3. `Decoding.decode` makes one call, in which `backend.py` attends with the kernels of `kernels/paged`. The scheduler
   then adds the new tokens to the jobs, and frees the pages of those that have ended.
"""
