"""Examples as `preview` shows them, to people and to programs."""

import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxrlhf import config
from jaxrlhf.config.sources import Task
from jaxrlhf.data.dataset import Example
from jaxrlhf.data.episode import Episode
from jaxrlhf.data.examples import Labelled, Message, Pair, Prompt, Tokens
from jaxrlhf.data.marking import CLOSE, OPEN, mark_targets
from jaxrlhf.data.messages import turn
from jaxrlhf.data.shares import mean_shares, steps_of
from jaxrlhf.data.stage_data import StageData
from jaxrlhf.data.template import Template
from jaxrlhf.data.tokenizer import Tokenizer
from jaxrlhf.data.turns import Turns, tool_call, tool_result
from jaxrlhf.user_code import function_name


def as_record(example: Example, *, with_margin: bool) -> dict[str, Any]:
    """An example as plain data, which does not depend on its file's layout. A prompt has no targets."""
    if isinstance(example, Prompt):
        return {"input_ids": example.ids, "loss_mask": [0] * len(example.ids)}
    if isinstance(example, Tokens):
        label = {"label": example.desirable} if isinstance(example, Labelled) else {}
        return {"input_ids": example.ids.tolist(), "loss_mask": example.loss_mask.astype(int).tolist(), **label}
    chosen, rejected = (as_record(side, with_margin=False) for side in (example.chosen, example.rejected))
    record: dict[str, Any] = {key: [chosen[key], rejected[key]] for key in chosen}
    return record | {"margin": example.margin} if with_margin else record


def preview_lines(
    data: StageData, tokenizer: Tokenizer, count: int, tasks: Sequence[tuple[Task, dict[str, float]]] = ()
) -> Iterator[str]:
    """Each source's sizes, task and first `count` examples, then the totals. A task comes with its rewards' weights."""
    played: list[config.Rollout] = []
    for (source, dataset), columns in zip(data.whole, data.column_uses, strict=True):
        task, weights = tasks[dataset.task] if dataset.task < len(tasks) else (None, {})
        lengths = dataset.lengths
        sizes = f"shortest {lengths.min():,}, median {np.median(lengths):,.0f}, longest {lengths.max():,}"
        yield f"{source.title}: {len(dataset):,} examples. Tokens: {sizes}."
        yield str(columns)
        first = next(iter(dataset))
        if task:
            yield from _task_lines(task.rollout, weights, first)
        for index in range(min(count, len(dataset))):
            for title, text in _parts(dataset[index], tokenizer):
                yield f"\nExample {index + 1}, {title}:"
                yield textwrap.indent(text, "  | ", lambda line: True)
        if task and task.rollout.has_turns and not task.rollout.agent and task.rollout not in played:
            played.append(task.rollout)
            yield from _episode_lines(first, task.rollout, tokenizer)
        yield ""
    evaluated = "to evaluate on" if data.trained_on else "held out"
    groups = {"to train on": data.train, evaluated: data.held_out, "for the pretraining loss": data.pretrain}
    totals = (f"{sum(map(len, datasets)):,} {purpose}" for purpose, datasets in groups.items() if datasets)
    yield f"Examples: {', '.join(totals)}."


def shares_line(stage: config.Online, data: StageData) -> str:
    shares = mean_shares(stage.data, data.train, steps_of(stage, data.train))
    parts = [f"{rows.label} {share:.1%}" for rows, share in zip(data.train, shares, strict=True)]
    return f"Shares of the prompts, averaged over the run: {', '.join(parts)}."


def _task_lines(rollout: config.Rollout, weights: dict[str, float], first: Prompt) -> Iterator[str]:
    rewards = [name if weight == 1 else f"{name} (weight {weight:g})" for name, weight in weights.items()]
    yield f"Rewards: {', '.join(rewards) or 'none listed'}."
    for title, made in (("Environment", rollout.environment or rollout.environment_factory), ("Agent", rollout.agent)):
        if made:
            yield f"{title}: {', '.join(made) if isinstance(made, dict) else function_name(made)}."
    if not rollout.has_turns:
        yield f"Limit: {rollout.max_new_tokens:,} new tokens."
        return
    tools = first.template_options.get("tools")
    if tools:
        yield f"Tools of its first row: {', '.join(tool['function']['name'] for tool in tools)}."
    in_all = f", and {rollout.max_episode_tokens:,} tokens in all" if rollout.max_episode_tokens else ""
    yield f"Limits: {rollout.max_turns:,} turns of {rollout.max_new_tokens:,} new tokens{in_all}."


def _episode_lines(prompt: Prompt, rollout: config.Rollout, tokenizer: Tokenizer) -> Iterator[str]:
    """An episode with made-up turns and the template's real text between them. No tool or environment is called."""
    template = Template(tokenizer, prompt.template_options)
    turns = Turns(template, rollout.response_template, has_observations=bool(rollout.environment))
    exchanges: list[tuple[Message, Message | None]] = []  # A turn of the model, and its answer.
    tools = prompt.template_options.get("tools")
    if tools:
        function = tools[0]["function"]
        call = tool_call(function["name"], dict.fromkeys(function.get("parameters", {}).get("required", ()), "..."))
        exchanges.append((turn("assistant", "") | {"tool_calls": [call]}, tool_result(function["name"], "(result)")))
    if rollout.environment:
        exchanges.append((turn("assistant", "(a move)"), turn("user", "(observation)")))
    exchanges.append((turn("assistant", "(the last turn)"), None))
    episode = Episode(prompt)
    for message, answer in exchanges:
        ids = turns.as_sampled(message)
        episode.add_sampled(ids, [0.0] * len(ids), 0)
        if answer:
            episode.add_unsampled(turns.following([answer], ids, has_stopped=tokenizer.is_special(ids[-1])))
    tokens = Tokens(
        np.array(prompt.ids + episode.completion_ids), np.array([False] * len(prompt.ids) + episode.completion_mask)
    )
    yield f"\nAn episode with made-up turns, loss on what the model samples in {OPEN} {CLOSE}:"
    yield textwrap.indent(_mark_targets(tokens, tokenizer), "  | ", lambda line: True)


def _parts(example: Example, tokenizer: Tokenizer) -> Iterator[tuple[str, str]]:
    if isinstance(example, Prompt):
        yield f"a prompt of {len(example.ids):,} tokens", _spell(example.ids, tokenizer)
        if example.columns:
            yield "its columns for rewards", "\n".join(f"{key}: {item!r:.200}" for key, item in example.columns.items())
        return
    if isinstance(example, Pair):
        sides = {"chosen, ": example.chosen, "rejected, ": example.rejected}
    elif isinstance(example, Labelled):
        sides = {"desirable, " if example.desirable else "undesirable, ": example}
    else:
        sides = {"": example}
    for name, side in sides.items():
        title = f"{name}{len(side.ids):,} tokens, loss on {side.loss_mask.sum():,} in {OPEN} {CLOSE}"
        yield title, _mark_targets(side, tokenizer)


def _mark_targets(tokens: Tokens, tokenizer: Tokenizer) -> str:
    return mark_targets(tokens.ids.tolist(), tokens.loss_mask, lambda ids: _spell(ids, tokenizer))


def _spell(ids: list[int], tokenizer: Tokenizer) -> str:
    return tokenizer.hf.decode(ids, clean_up_tokenization_spaces=False)
