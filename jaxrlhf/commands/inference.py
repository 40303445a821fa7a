"""The work of `score` and `generate`. Every input row gets one output line, in order, with an `error` if it is bad."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxrlhf import config
from jaxrlhf.batching.lengths import Lengths
from jaxrlhf.config.checks import checked
from jaxrlhf.config.sources import require_no_task
from jaxrlhf.data.episode import Episode
from jaxrlhf.data.layouts import Row
from jaxrlhf.data.scored import joined
from jaxrlhf.data.skipping import BadRow, Skipped, Tally
from jaxrlhf.data.sources import Reader
from jaxrlhf.data.tokenizer import TemplateRefusal
from jaxrlhf.data.tokenizing import ensure_template, template_options, to_prompt, to_scored_items
from jaxrlhf.engines.jax.engine import JaxEngine
from jaxrlhf.hf.folder import open_model
from jaxrlhf.hf.pretrained import Pretrained
from jaxrlhf.log import logger
from jaxrlhf.rewards.classifier import ClassifierScorer, Judged, encode_for, open_reward_model
from jaxrlhf.rollout.player import Player
from jaxrlhf.rollout.queue import play_all
from jaxrlhf.runtime.context import Context
from jaxrlhf.runtime.programs import use_compilation_cache

_ROWS_AT_A_TIME = 1024

Line = dict[str, Any]


class _Job:
    """Reads a source twice: to check it and find its lengths before any weights load, and then to answer it."""

    def __init__(self, source: config.Source, convert: Callable[[Row], Any]) -> None:
        self._source, self.reader, self._convert = source, Reader(source), convert
        use_compilation_cache()

    def _items(self, tally: Tally) -> Iterator[Any]:
        for location, row in self.reader.rows():
            try:
                if isinstance(row, Skipped):
                    raise row
                item = self._convert(row)
                tally.keep(row.notes, {})
            except (Skipped, TemplateRefusal) as why:
                item = why if isinstance(why, Skipped) else BadRow("the chat template refuses it", str(why.__cause__))
                tally.skip(location, item)
            yield item

    def check(self, measure: Callable[[Any], int]) -> np.ndarray:
        """Reports the rows that cannot be used, and gives the lengths of the others."""
        tally = Tally()
        lengths = [measure(item) for item in self._items(tally) if not isinstance(item, Skipped)]
        tally.check(self._source.title, self._source.max_bad_fraction)
        tally.log(self._source.title)
        return np.array(lengths)

    def lines(self, answer: Callable[[list[Any], int], list[Line]], blank: Line) -> Iterator[Line]:
        """`answer` takes a part's items and its number."""
        items, count = self._items(Tally()), 0
        while part := list(itertools.islice(items, _ROWS_AT_A_TIME)):
            usable = [item for item in part if not isinstance(item, Skipped)]
            answers = iter(answer(usable, count // _ROWS_AT_A_TIME) if usable else ())
            yield from (blank | {"error": str(item)} if isinstance(item, Skipped) else next(answers) for item in part)
            logger.info(f"{(count := count + len(part)):,} rows done.")


def scored_lines(reward: config.RewardModel, source: config.Source) -> Iterator[Line]:
    def convert(row: Row) -> list[tuple[Judged, int]]:
        options = template_options(row, source)
        sides = zip(to_scored_items(row, source, folder.tokenizer), row.replies or [[]], strict=True)
        items = [Judged(content, options, joined(reply)) for content, reply in sides]
        return [(item, len(encode_for(folder, item, text_pair)[0])) for item in items]

    job = _Job(source, convert)
    folder, text_pair = open_reward_model(reward)
    longest = job.check(lambda sides: max(length for _, length in sides)).max() + 1  # One more for a reward token.
    scorer = ClassifierScorer("model", reward, Context.on_devices(), int(longest))
    scorer.model.load()

    def answer(rows: list[Any], _: int) -> list[Line]:
        scores = iter(scorer.score_items([item for sides in rows for item, _ in sides]).tolist())
        _warn_of_cuts(scorer)
        names = {1: ["score"], 2: ["chosen_score", "rejected_score"]}
        return [{name: next(scores) for name in names[len(sides)]} for sides in rows]

    yield from job.lines(answer, {"score": None})


def generated_lines(
    options: config.Model,
    source: config.Source,
    rollout: config.Rollout,
    reward: config.RewardModel | None,
    *,
    seed: int,
    greedy: bool,
) -> Iterator[Line]:
    def convert(row: Row) -> Any:
        prompt = to_prompt(row, source, folder.tokenizer)
        folder.tokenizer.check_ids(prompt.ids, folder.vocab_size)
        if len(prompt.ids) > room:
            raise Skipped(f"over {room:,} tokens, all that the model's positions leave beside --max-new-tokens")
        return prompt

    job, folder, context = _Job(source, convert), open_model(options), Context.on_devices()
    folder.require_positions(rollout.max_new_tokens + 1, "--max-new-tokens plus a prompt")
    room, each = folder.architecture.max_positions - rollout.max_new_tokens, rollout.samples_per_prompt
    if not folder.tokenizer.has_template and any(
        getattr(row, "form", "") == "messages" for _, row in job.reader.rows()
    ):
        ensure_template(folder.tokenizer)
    lengths = job.check(lambda prompt: len(prompt.ids))
    prompts = Lengths.of_array(lengths)
    model = Pretrained("model", folder, options, context)
    samples = each * min(len(lengths), _ROWS_AT_A_TIME)
    ample = ClassifierScorer.ample_tokens(prompts.longest + rollout.max_new_tokens)
    scorer = ClassifierScorer("model", reward, context, ample, each) if reward else None
    player = Player(rollout, folder, folder.stop_ids(), prompts.longest)
    sampler = JaxEngine(model, rollout, folder.stop_ids(), context, samples=samples, prompts=prompts)
    for pretrained in (model, scorer.model) if scorer else (model,):
        pretrained.load()

    def answer(rows: list[Any], part: int) -> list[Line]:
        drawn = play_all(sampler, player, rows, each, 0 if greedy else rollout.temperature, (seed, part))
        scores = scorer.score(drawn).reshape(-1, each) if scorer else None
        _warn_of_cuts(scorer)
        return [
            _line_of(drawn[row * each :][:each], None if scores is None else scores[row]) for row in range(len(rows))
        ]

    with sampler.running():
        yield from job.lines(answer, {"completion": None})


def _warn_of_cuts(scorer: ClassifierScorer | None) -> None:
    if scorer and scorer.truncated:
        logger.warning(f"{scorer.truncated} inputs were over the reward model's {scorer.max_tokens} tokens, and cut.")


def _line_of(group: list[Episode], scores: np.ndarray | None) -> Line:
    """The best completion, or without scores the first, and then all of them if there are several."""
    samples: list[Line] = [{"completion": episode.completion, "finished": episode.finished} for episode in group]
    if scores is not None:
        samples = [
            sample | {"score": None if np.isnan(score) else score}
            for sample, score in zip(samples, scores.tolist(), strict=True)
        ]
    best = samples[0 if scores is None else int(np.nan_to_num(scores, nan=-np.inf).argmax())]
    return {"prompt": group[0].prompt, **best} | ({"samples": samples} if len(samples) > 1 else {})


def any_rows(data: Any) -> config.Source:
    """Bare data may have any share of bad rows, as each gets a line that says why. A string in a list is a prompt."""
    if isinstance(data, list | tuple):
        data = [{"prompt": row} if isinstance(row, str) else row for row in data]
    source = checked(data, config.Source, "data")
    require_no_task([source], "this command")
    return source if source is data else dataclasses.replace(source, max_bad_fraction=1)
