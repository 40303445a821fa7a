"""All the data of a stage. Both `train` and `preview` get it here, so they cannot differ."""

import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxrlhf import config
from jaxrlhf.config.sources import Task
from jaxrlhf.config.stages import not_runnable
from jaxrlhf.data.columns import ColumnUse, account, require_reward_columns
from jaxrlhf.data.dataset import Dataset
from jaxrlhf.data.examples import ToolsByEnvironment
from jaxrlhf.data.feedback import LABEL_COLUMNS
from jaxrlhf.data.labels import labels_of
from jaxrlhf.data.overlap import Overlap, among
from jaxrlhf.data.prepare import Kind, Recipe, prepare
from jaxrlhf.data.shares import mean_shares, steps_of
from jaxrlhf.data.skipping import Tally
from jaxrlhf.data.tokenizer import Tokenizer
from jaxrlhf.data.tokenizing import ensure_template
from jaxrlhf.errors import UserError
from jaxrlhf.log import logger


@dataclass(frozen=True)
class StageData:
    train: list[Dataset]
    """One for each source. A small source may be held out whole, and is then empty."""
    held_out: list[Dataset]
    """One for each source of `eval_data`, or else the non-empty parts that `eval_fraction` takes."""
    pretrain: list[Dataset]
    whole: list[tuple[config.Source, Dataset]]
    """Each source before the split: those of `data`, `eval_data` and `pretrain`, in this order."""
    column_uses: list[ColumnUse]
    """One for each source of `whole`."""
    choices: dict[str, Any]
    """Plain data for the run's record. Given back as `began_with`, it keeps a stored run on its rows."""
    trained_on: int
    """How many examples of `held_out` have a prompt that is trained on after all."""
    prompting: list[dict[str, Any]]
    """For each source of `data`: its `share` of what the chat template renders, and the `variables` of all its rows."""

    @property
    def is_legacy(self) -> bool:
        return is_legacy_run(self.choices)

    @property
    def overlap_metrics(self) -> dict[str, float]:
        """Metrics that go with every evaluation, so that scores on trained prompts do not pass for held-out ones."""
        return {"trained_on": self.trained_on} if self.trained_on else {}

    @property
    def fingerprint(self) -> str:
        """A hash of what is trained on. `eval_data` may change on resume, so it is not in it."""
        hashes = [[dataset.fingerprint for dataset in group] for group in (self.train, self.pretrain)]
        return hashlib.sha256(repr(hashes).encode()).hexdigest()


def is_legacy_run(began_with: dict[str, Any] | None) -> bool:
    """Whether 0.1.0 or 0.2.0 began the run, which then keeps their rules for rows, stop strings and scores."""
    return began_with is not None and began_with.get("legacy", True)


def load_stage_data(
    stage: config.Stage,
    tokenizer: Tokenizer,
    vocab_size: int,
    tools: Sequence[ToolsByEnvironment | None] = (),
    began_with: dict[str, Any] | None = None,
) -> StageData:
    """Prepares each of the stage's sources, and gives the tokenizer the plain template if they need it.

    `tools` has the schemas for each of an online stage's tasks, or None for one without turns. `began_with` is a stored
    run's `StageData.choices`, and empty for a run from before there were any.
    """
    is_legacy = is_legacy_run(began_with)
    tokenizer.has_legacy_rules = is_legacy
    tasks = stage.tasks if isinstance(stage, config.Online) else []
    tools = [
        {} if task.rollout.environment and not task.rollout.tools and not is_legacy else own  # Each row keeps its own.
        for task, own in zip(tasks, tools or [None] * len(tasks), strict=True)
    ]
    has_turns = any(own is not None for own in tools)
    if (isinstance(stage, config.RewardTraining) or has_turns) and not tokenizer.has_template:
        tokenizer.require_base_model()
        ensure_template(tokenizer)
    had_template = tokenizer.has_template
    prepared = _prepare_all(stage, tokenizer, vocab_size, tools)
    if tokenizer.has_template != had_template:  # The sources before the one that needed it must use it too.
        prepared = _prepare_all(stage, tokenizer, vocab_size, tools)
    if began_with is None:
        _require_enough_room(stage, prepared)
    datasets = [dataset for _, dataset, _ in prepared]
    train_end = len(stage.data)
    eval_end = train_end + len(stage.eval_data)
    uses = [_report(stage, source, tally, task) for (source, _, tally), task in itertools.zip_longest(prepared, tasks)]
    for number, dataset in enumerate(datasets):
        dataset.task = number
    require_reward_columns(tasks, datasets)
    train = datasets[:train_end]
    held_out = datasets[train_end:eval_end]
    pretrain = datasets[eval_end:]
    for sources, group in ((stage.data, train), (stage.eval_data, held_out)):
        for label, dataset in zip(labels_of(sources), group, strict=True):
            dataset.label = label
    if not held_out and isinstance(stage, config.Online | config.Offline) and stage.eval_fraction:
        train, held_out = _split_by_prompt(train, stage.eval_fraction, stage.seed)
        if stage.checkpoint.keep_best and not held_out:
            raise UserError("checkpoint.keep_best needs held-out rows, but all the rows have the same prompt.")
        emptied = [dataset.label for dataset in train if not len(dataset)]
        if isinstance(stage, config.Online) and emptied:
            raise UserError(f"eval_fraction leaves {emptied[0]} no prompt to train on. Lower it, or give eval_data.")

    overlap = Overlap(held_out, with_columns=[number for number, task in enumerate(tasks) if task.brings_reward])
    excluded = overlap.to_exclude([train, pretrain]) if began_with is None else began_with.get("excluded", [])
    titles = [source.title for source, _, _ in prepared]
    train = [overlap.without(excluded, dataset, title) for dataset, title in zip(train, titles, strict=False)]
    pretrain = [overlap.without(excluded, rows, title) for rows, title in zip(pretrain, titles[eval_end:], strict=True)]
    whole = [(source, dataset) for source, dataset, _ in prepared]
    choices = {"legacy": is_legacy, "excluded": excluded}
    trained_on = overlap.count_trained_on(train + pretrain)
    tallies = [tally for _, _, tally in prepared[:train_end]]
    shares: Sequence[float] = [tally.kept for tally in tallies]
    if isinstance(stage, config.Online):
        steps = steps_of(stage, train)
        shares = mean_shares(stage.data, train, steps)
        if stage.pretrain:
            mean_shares(stage.pretrain.data, pretrain, steps)  # A faulty weight function is refused before training.
    prompting = list(map(_prompting, shares, tallies))
    return StageData(train, held_out, pretrain, whole, uses, choices, trained_on, prompting)


def _prompting(share: float, tally: Tally) -> dict[str, Any]:
    return {"share": 0 if tally.variables is None else share, "variables": tally.variables or {}}


def _require_enough_room(stage: config.Stage, prepared: list[tuple[config.Source, Dataset, Tally]]) -> None:
    for index, (source, _, tally) in enumerate(prepared):
        setting = "max_tokens"
        if isinstance(stage, config.Online):
            is_prompts = index < len(stage.data) + len(stage.eval_data)
            setting = "Rollout.max_prompt_tokens" if is_prompts else "Pretrain.max_tokens"
        tally.check_lengths(source.title, setting, source.max_long_fraction)


def _report(stage: config.Stage, source: config.Source, tally: Tally, task: Task | None) -> ColumnUse:
    tally.log(source.title)
    for_the_loss = LABEL_COLUMNS if isinstance(stage, config.KTO) else [getattr(stage, "margin_column", None) or ""]
    if task and task.brings_reward:
        for_the_loss = list(tally.columns)  # Its `reset` or its agent is offered them all.
    use = account(tally, task.rewards if task else (), for_the_loss)
    logger.info(f"{source.title}: {use}")
    if use.unused_text and not task:
        logger.warning(
            f"{source.title}: the text in {', '.join(use.unused_text)} is not trained on. If it should be, put it into "
            "the prompt or the response with the source's `map_fn`."
        )
    return use


def _prepare_all(
    stage: config.Stage, tokenizer: Tokenizer, vocab_size: int, tools: Sequence[ToolsByEnvironment | None]
) -> list[tuple[config.Source, Dataset, Tally]]:
    sources = [*stage.data, *stage.eval_data]
    if isinstance(stage, config.Online):  # Rows are read otherwise for an agent, which may be the stage's.
        sources = [replace(task.source, agent=task.rollout.agent) for task in stage.tasks]
    jobs = [(source, *_kind_and_limit(stage)) for source in sources]
    if isinstance(stage, config.Online) and stage.pretrain:
        jobs += [(source, "demonstrations", stage.pretrain.max_tokens) for source in stage.pretrain.data]
    margin_column = stage.margin_column if isinstance(stage, config.RewardTraining) else None
    return [
        (source, *prepare(Recipe(source, tokenizer, kind, max_tokens, vocab_size, margin_column, own_tools)))
        for (source, kind, max_tokens), own_tools in itertools.zip_longest(jobs, tools)
    ]


def _kind_and_limit(stage: config.Stage) -> tuple[Kind, int]:
    match stage:
        case config.Online():
            return "prompts", stage.rollout.max_prompt_tokens
        case config.SFT():
            return "demonstrations", stage.max_tokens
        case config.RewardTraining():
            return "reward_pairs", stage.max_tokens
        case config.DPO():
            return "dpo_pairs", stage.max_tokens
        case config.KTO():
            return "labelled", stage.max_tokens
    raise not_runnable(stage)


def _split_by_prompt(datasets: list[Dataset], fraction: float, seed: int) -> tuple[list[Dataset], list[Dataset]]:
    """Holds out this share of the distinct prompts with all their rows, leaving at least one on each side."""
    prompts = np.unique(np.concatenate([dataset.prompt_keys for dataset in datasets]))
    if len(prompts) < 2:
        logger.warning("Nothing is held out, as all the rows have the same prompt.")
        return datasets, []
    count = min(max(round(fraction * len(prompts)), 1), len(prompts) - 1)
    held_prompts = np.random.default_rng(seed).permutation(prompts)[:count]
    parts = [(dataset, among(dataset.prompt_keys, held_prompts)) for dataset in datasets]
    train = [dataset.select(np.flatnonzero(~is_held)) for dataset, is_held in parts]
    held_out = [dataset.select(np.flatnonzero(is_held)) for dataset, is_held in parts if is_held.any()]
    logger.info(f"Held out {sum(map(len, held_out)):,} examples, those of {count:,} of the {len(prompts):,} prompts.")
    return train, held_out
