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
        self._source = source
        self.reader = Reader(source)
        self._convert = convert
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
        """A line for each row. `answer` gets the usable items of one part of the rows, and that part's number."""
        items = self._items(Tally())
        count = 0
        while part := list(itertools.islice(items, _ROWS_AT_A_TIME)):
            usable = [item for item in part if not isinstance(item, Skipped)]
            answers = iter(answer(usable, count // _ROWS_AT_A_TIME) if usable else ())
            for item in part:
                if isinstance(item, Skipped):
                    yield blank | {"error": str(item)}
                else:
                    yield next(answers)
            count += len(part)
            logger.info(f"{count:,} rows done.")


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
        items = [item for sides in rows for item, _ in sides]
        scores = iter(scorer.score_items(items).tolist())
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

    job = _Job(source, convert)
    folder = open_model(options)
    context = Context.on_devices()
    folder.require_positions(rollout.max_new_tokens + 1, "--max-new-tokens plus a prompt")
    room = folder.architecture.max_positions - rollout.max_new_tokens
    group_size = rollout.samples_per_prompt
    if not folder.tokenizer.has_template:
        has_conversations = any(getattr(row, "form", "") == "messages" for _, row in job.reader.rows())
        if has_conversations:
            ensure_template(folder.tokenizer)
    lengths = job.check(lambda prompt: len(prompt.ids))
    prompts = Lengths.of_array(lengths)
    model = Pretrained("model", folder, options, context)
    samples = group_size * min(len(lengths), _ROWS_AT_A_TIME)
    ample = ClassifierScorer.ample_tokens(prompts.longest + rollout.max_new_tokens)
    scorer = ClassifierScorer("model", reward, context, ample, group_size) if reward else None
    player = Player(rollout, folder, folder.stop_ids(), prompts.longest)
    sampler = JaxEngine(model, rollout, folder.stop_ids(), context, samples=samples, prompts=prompts)
    model.load()
    if scorer:
        scorer.model.load()

    def answer(rows: list[Any], part: int) -> list[Line]:
        drawn = play_all(sampler, player, rows, group_size, 0 if greedy else rollout.temperature, (seed, part))
        scores = scorer.score(drawn).reshape(-1, group_size) if scorer else None
        _warn_of_cuts(scorer)
        lines = []
        for row in range(len(rows)):
            group = drawn[row * group_size : (row + 1) * group_size]
            lines.append(_line_of(group, None if scores is None else scores[row]))
        return lines

    with sampler.running():
        yield from job.lines(answer, {"completion": None})


def _warn_of_cuts(scorer: ClassifierScorer | None) -> None:
    if scorer and scorer.truncated:
        logger.warning(f"{scorer.truncated} inputs were over the reward model's {scorer.max_tokens} tokens, and cut.")


def _line_of(group: list[Episode], scores: np.ndarray | None) -> Line:
    """The best completion, or without scores the first, and then all of them if there are several."""
    samples: list[Line] = [{"completion": episode.completion, "finished": episode.finished} for episode in group]
    best = 0
    if scores is not None:
        for sample, score in zip(samples, scores.tolist(), strict=True):
            sample["score"] = None if np.isnan(score) else score
        best = int(np.nan_to_num(scores, nan=-np.inf).argmax())
    line: Line = {"prompt": group[0].prompt, **samples[best]}
    if len(samples) > 1:
        line["samples"] = samples
    return line


def any_rows(data: Any) -> config.Source:
    """The data as a source. A string in a list is a prompt.

    Data that is not yet a `Source` may have any share of bad rows, as each gets a line that says why.
    """
    if isinstance(data, list | tuple):
        data = [{"prompt": row} if isinstance(row, str) else row for row in data]
    source = checked(data, config.Source, "data")
    require_no_task([source], "this command")
    return source if source is data else dataclasses.replace(source, max_bad_fraction=1)
