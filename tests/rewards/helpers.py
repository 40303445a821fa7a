from jaxrlhf import config
from jaxrlhf.data.examples import Prompt
from jaxrlhf.rewards.combined import CombinedRewards, ScoredTask
from jaxrlhf.rewards.functions import FunctionScorer
from jaxrlhf.runtime.context import Context
from tests.harness import episode_of


def samples_of(*completions):
    prompt = Prompt([1], "Say a number.", None, {"tests": [{"left": 3}]})
    return [episode_of(prompt, text, [5], True) for text in completions]


def score(fn, completions, group_size=1, **options):
    scorer = FunctionScorer("judge", config.RewardFunction(fn, **options), ["tests"])
    with scorer.running():
        return scorer.score(samples_of(*completions), group_size)


def combined(*rewards):
    return CombinedRewards([ScoredTask(rewards, [], 4, 4)], Context.on_devices(), 1)
