"""Tells from a run's metrics, in plain words, when it is going wrong."""

import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from jaxrlhf.tracking.names import BROUGHT_REWARDS, REWARD_STATISTICS, by_source

MISSING_COLUMN = "Check that the source has the columns that it reads, or give the source its own `rewards`."
WINDOW = 5  # A sign must hold over this many steps, as single steps are noisy.
_RUNAWAY_KL_PER_TOKEN = 1.0
_NEGATIVE_KL = -0.1
_COLLAPSED_ENTROPY_SHARE = 0.1
_FLATTENED_REWARD_SHARE = 1e-3

Lines = Sequence[dict[str, Any]]
Warnings = Iterator[tuple[str, str]]  # A kind and a message each.


class Watch:
    """Follows a run's metrics, and gives each kind of warning once."""

    def __init__(self) -> None:
        self._first: list[dict[str, Any]] = []  # Of the steps in which the actor or the model learns.
        self._recent: list[dict[str, Any]] = []  # Two windows.
        self._by_source: dict[str, list[dict[str, Any]]] = {}  # A window of the steps that drew from each.
        self._given: set[str] = set()

    def add(self, line: dict[str, Any]) -> list[str]:
        self._recent = [*self._recent[1 - 2 * WINDOW :], line]
        for label, own in by_source(line).items():
            self._by_source[label] = [*self._by_source.get(label, [])[1 - WINDOW :], own]
        if ("actor/entropy" in line or "loss" in line) and len(self._first) < WINDOW:
            self._first.append(line)
        new = {kind: text for kind, text in self.current() if kind not in self._given}
        self._given.update(new)
        return list(new.values())

    def current(self) -> Warnings:
        if not self._recent:
            return
        before = self._recent[:-WINDOW]
        latest = self._recent[-WINDOW:]
        yield from _of_kl(before, latest, has_run_away="kl_runaway" in self._given)
        yield from _of_entropy(self._first, latest)
        yield from _of_episodes(latest)
        yield from _of_rewards(latest)
        yield from _of_loss(self._first, before, latest)
        if latest[-1].get("skipped_updates"):
            yield "not_finite", "A gradient was not finite, so its update was skipped."
        if len(self._by_source) > 1:
            for label, own in self._by_source.items():
                for kind, text in (*_of_episodes(own), *_of_silent_rewards(own)):
                    yield f"{kind} in {label}", f"In the source {label!r}: {text}"


def standing_warnings(lines: Iterable[dict[str, Any]]) -> list[str]:
    """The warnings that hold at the last of a run's lines."""
    watch = Watch()
    for line in lines:
        watch.add(line)
    return [text for _, text in watch.current()]


def _level(name: str, lines: Lines, at_least: int = WINDOW) -> float:
    """A metric's median. With too few values it is NaN, for which no comparison holds."""
    values = [line[name] for line in lines if line.get(name) is not None]
    return statistics.median(values) if len(values) >= at_least else math.nan


def _of_kl(before: Lines, latest: Lines, has_run_away: bool) -> Warnings:
    kl = _level("kl/mean", latest)
    values = [line.get("kl/mean") or 0 for line in latest]
    if kl > _RUNAWAY_KL_PER_TOKEN * _level("completion/length", latest):
        advice = "Read some completions: the model may be gaming the reward. Raise kl.coef or lower the learning rate."
        if values[-1] == max(values) and kl > 1.1 * _level("kl/mean", before or latest[:1], 1):
            yield "kl_runaway", f"KL is running away: {kl:.1f} nats per completion, more than one per token. {advice}"
        elif has_run_away:
            yield "kl_runaway", f"KL is {kl:.1f} nats per completion, more than one per token. {advice}"
    if kl < _NEGATIVE_KL and max(values) < 0:
        advice = "With rollout.top_k or rollout.top_p, truncation_correction must be on."
        yield (
            "kl_negative",
            f"KL stays negative ({kl:.2f} nats per completion), but a true KL is never negative. {advice}",
        )


def _of_entropy(first: Lines, latest: Lines) -> Warnings:
    entropy = _level("actor/entropy", latest)
    start = _level("actor/entropy", first)
    if entropy < _COLLAPSED_ENTROPY_SHARE * start:
        advice = "The model has almost stopped exploring. Raise kl.coef or entropy_coef, or lower the learning rate."
        yield "entropy_collapse", f"Entropy has collapsed from {start:.2f} to {entropy:.2f} nats per token. {advice}"


def _of_episodes(latest: Lines) -> Warnings:
    shares = _shares_cut_off(latest)
    if sum(shares.values()) > 0.5 and not _only_distils(latest[-1]):
        causes = ", ".join(f"{share:.0%} by rollout.{limit}" for limit, share in shares.items() if share)
        sign = f"Most completions ({sum(shares.values()):.0%}) are cut off: {causes}"
        yield "cut_off", f"{sign}. Unless that is intended, raise the limit or set unfinished_penalty."
    silent = _level("groups/no_signal", latest)
    if silent > 0.5:
        advice = "The task may be too easy or too hard. Raise rollout.samples_per_prompt or set resample_rounds."
        sign = f"In most groups ({silent:.0%}) all completions get the same reward"
        yield "no_signal", f"{sign}, so they teach nothing. {advice}"


def _of_silent_rewards(latest: Lines) -> Warnings:
    """Warns of a reward that gives a source no score, which the source's other rewards would hide."""
    if len(latest) != WINDOW:
        return
    for key in latest[-1]:
        group, _, name = key.partition("/")
        is_reward = group == "reward" and name not in (*REWARD_STATISTICS, *BROUGHT_REWARDS) and "/" not in name
        if is_reward and all(line.get(key) is None for line in latest):
            yield f"silent {name}", f"The reward {name} has given no score in {WINDOW} steps. {MISSING_COLUMN}"


def _shares_cut_off(latest: Lines) -> dict[str, float]:
    """The share of completions that each limit has cut off."""
    if "episode/turns" not in latest[-1]:
        return {"max_new_tokens": 1 - _level("completion/finished", latest)}
    limits = ("max_new_tokens", "max_turns", "max_episode_tokens")
    return {limit: _level(f"episode/ended_by_{limit}", latest) for limit in limits}


def _only_distils(line: dict[str, Any]) -> bool:
    """Whether only a teacher teaches. A completion that is cut off is then as useful as any other."""
    return "reward/mean" not in line and ("teacher/kl" in line or "episodes" in line)


def _of_rewards(latest: Lines) -> Warnings:
    last = latest[-1]
    unscored = last.get("reward/unscored")
    if unscored and last.get("reward/mean") is None:
        outcome = "only the teacher taught" if "teacher/kl" in last else "the step changed nothing"
        yield "unscored", f"None of a step's {unscored} samples got a score, so {outcome}."
    elif last.get("actor/updates") == 0:
        yield "masked", "All of a step's completions were cut off, so mask_unfinished left nothing to train on."
    skipped = last.get("skipped_scores")
    if skipped:
        yield "skipped", f"A reward has failed on {skipped} of a step's samples, which were left out."
    truncated = last.get("reward/truncated")
    if truncated:
        advice = "Raise RewardModel.max_tokens if the model's context allows it."
        yield "truncated", f"{truncated} inputs were too long for the reward model, and were cut. {advice}"
    outliers = last.get("normalization/outliers")
    if outliers:
        sign = f"{outliers} of a step's rewards were over a million times the usual size"
        yield "outliers", f"{sign}. They were capped, and left out of the running statistics. Look in rollouts/."
    spread = _level("reward/std", latest)
    scale = _level("normalization/std", latest)
    if 0 < spread < _FLATTENED_REWARD_SHARE * scale:
        sign = f"Rewards differ by {spread:.2g}, but normalize_rewards divides them by {scale:.2g}"
        advice = "Earlier rewards were far larger. Bound the reward, or turn normalize_rewards off."
        yield "flattened", f"{sign}, so they teach almost nothing. {advice}"


def _of_loss(first: Lines, before: Lines, latest: Lines) -> Warnings:
    """A step's loss is from before its update, so the first is the untrained model's."""
    if not first or first[0].get("loss") is None:
        return
    uniform = latest[-1].get("uniform_loss", math.inf)
    earlier = _level("loss", before)
    later = [line for line in latest if line is not first[0]]
    losses = {  # Each at the start, and now.
        "loss": (first[0]["loss"], _level("loss", later, 2)),
        "evaluation loss": (_level("initial/loss", first, 1), _level("eval/loss", latest[-1:], 1)),
    }
    advice = "Lower the learning rate, and start again in another run_dir."
    for kind, (was, now) in losses.items():
        is_stuck = kind == "loss" and now > 0.99 * earlier
        is_lasting = kind != "loss" or len(later) == WINDOW
        if now > 0.95 * uniform and (was < 0.9 * uniform or is_stuck):
            sign = f"The {kind} is {now:.2f}, and a uniform guess has {uniform:.2f}"
            yield "diverged", f"{sign}: training has diverged or learns nothing, and the model is of no use. {advice}"
            return
        if is_lasting and now > max(was + 2, 1.5 * was):
            yield "diverged", f"The {kind} has risen from {was:.2f} to {now:.2f}, so training has diverged. {advice}"
            return
