from benchmarks.sampling import complete, seeded_requests
from jaxrlhf import config
from jaxrlhf.batching.lengths import Lengths
from jaxrlhf.engines.jax.sampler import Sampler
from jaxrlhf.runtime.platform import CPU
from tests.harness import load

STOPS = list(range(100, 140))


def make(folder, stops=STOPS, *, mesh=None, samples=10, longest=17, platform=CPU, **options):
    model, context = load(folder, mesh=mesh)
    context.platform = platform
    rollout = config.Rollout(**{"max_new_tokens": 10} | options)
    sampler = Sampler(model, rollout, stops, context, samples=samples, prompts=Lengths(longest, longest, 5, 0))
    return sampler, lambda prompts, *key: complete(
        sampler, seeded_requests(sampler, prompts, rollout.temperature, *key)
    )
