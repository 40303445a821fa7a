"""Scores from an HTTP service. docs/reference/rewards.md describes the protocol."""

from collections.abc import Sequence
from typing import Any

import httpx

from jaxrlhf import config
from jaxrlhf.data.episode import Episode
from jaxrlhf.errors import UserError
from jaxrlhf.rewards.keywords import TrainerState
from jaxrlhf.rewards.scores import SKIPPED, Score, checked_scores
from jaxrlhf.rewards.service import Service, excerpt


class RemoteScorer(Service):
    def __init__(self, name: str, options: config.RemoteReward) -> None:
        super().__init__(name, options.url, options)
        self._batch_size = options.batch_size

    def score(self, episodes: Sequence[Episode], group_size: int = 1, state: TrainerState | None = None) -> list[Score]:
        batches = [episodes[start : start + self._batch_size] for start in range(0, len(episodes), self._batch_size)]
        scores: list[Score] = []
        for response, batch in zip(self.post_each(batches, _body), batches, strict=True):
            scores += self._read(response, batch)
        return scores

    def _read(self, response: httpx.Response | None, episodes: Sequence[Episode]) -> list[Score]:
        if response is None:
            return [SKIPPED] * len(episodes)
        try:
            rewards = response.json()["rewards"]
        except (ValueError, KeyError, TypeError) as error:
            found = excerpt(response)
            raise UserError(f'The reward {self._name} must answer {{"rewards": [...]}}, not {found!r}.') from error
        return checked_scores(rewards, episodes, self._name)


def _body(episodes: Sequence[Episode]) -> dict[str, Any]:
    return {"samples": [_sample(episode) for episode in episodes]}


def _sample(episode: Episode) -> dict[str, Any]:
    sample: dict[str, Any] = {
        "prompt": episode.prompt,
        "completion": episode.completion,
        "completion_ids": episode.completion_ids,
    }
    if episode.turns:
        sample["messages"] = [*episode.problem.messages, *episode.scored_turns]
    sample["finished"] = episode.finished
    sample["columns"] = episode.columns
    return sample
