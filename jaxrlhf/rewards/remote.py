"""Scores from an HTTP service. docs/rewards.md describes the protocol."""

import asyncio
import json
import os
from collections.abc import Sequence

import httpx

from jaxrlhf import config
from jaxrlhf.errors import RunError, UserError
from jaxrlhf.rewards.functions import Scores, checked_scores
from jaxrlhf.rewards.samples import Sample

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0


class RemoteScorer:
    def __init__(self, name: str, options: config.RemoteReward) -> None:
        self._name, self._options = name, options
        self._headers = {"Content-Type": "application/json"}
        if options.token_env:
            if not (token := os.environ.get(options.token_env, "").strip()):
                raise UserError(f"The reward {name} takes its token from ${options.token_env}, which is not set.")
            self._headers["Authorization"] = f"Bearer {token}"

    def score(self, samples: Sequence[Sample]) -> Scores:
        return asyncio.run(self._score_batches(samples))

    async def _score_batches(self, samples: Sequence[Sample]) -> Scores:
        size, in_flight = self._options.batch_size, asyncio.Semaphore(self._options.concurrency)
        async with httpx.AsyncClient(headers=self._headers, timeout=None) as client:

            async def score_batch(start: int) -> Scores:
                async with in_flight:
                    return await self._request(client, samples[start : start + size])

            try:
                async with asyncio.TaskGroup() as group:
                    tasks = [group.create_task(score_batch(start)) for start in range(0, len(samples), size)]
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
        return [score for task in tasks for score in task.result()]

    async def _request(self, client: httpx.AsyncClient, samples: Sequence[Sample]) -> Scores:
        options = self._options
        body = json.dumps({"samples": [_describe(sample) for sample in samples]}, default=str)
        for attempt in range(options.retries + 1):
            if attempt:
                await asyncio.sleep(min(_FIRST_PAUSE * 2 ** (attempt - 1), _LONGEST_PAUSE))
            try:
                # A limit on the whole request: httpx's own would let an answer trickle in for ever.
                response = await asyncio.wait_for(client.post(options.url, content=body), options.timeout)
            except TimeoutError:
                failure = f"no answer within {options.timeout:g} s"
            except httpx.RequestError as error:
                failure = f"{type(error).__name__}: {error}"
            else:
                if response.is_success:
                    return self._read(response, samples)
                failure = f"status {response.status_code}: {response.text[:200]}"
                if response.status_code not in (408, 429) and not response.is_server_error:
                    break
        raise RunError(
            f"The reward {self._name} failed after {attempt + 1} attempt(s), with {failure}. "
            f"The request had {len(samples)} samples, starting with {samples[0]}."
        )

    def _read(self, response: httpx.Response, samples: Sequence[Sample]) -> Scores:
        try:
            rewards = response.json()["rewards"]
        except (ValueError, KeyError, TypeError) as error:
            found = response.text[:200]
            raise UserError(f'The reward {self._name} must answer {{"rewards": [...]}}, not {found!r}.') from error
        return checked_scores(rewards, samples, self._name)


def _describe(sample: Sample) -> dict[str, object]:
    return {
        "prompt": sample.prompt.content,
        "completion": sample.completion,
        "completion_ids": sample.completion_ids,
        "finished": sample.finished,
        "columns": sample.prompt.columns,
    }
