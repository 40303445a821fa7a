"""Tells from a run's metrics, in plain words, when it is going wrong."""

import statistics
from collections.abc import Iterator, Sequence
from typing import Any

WINDOW = 5  # A sign must hold over this many steps, as single steps are noisy.
_RUNAWAY_KL_PER_TOKEN = 1.0
_NEGATIVE_KL = -0.1
_COLLAPSED_ENTROPY_SHARE = 0.1

Lines = Sequence[dict[str, Any]]


def current_warnings(first: Lines, latest: Lines) -> Iterator[tuple[str, str]]:
    """A kind and a message for each sign in the latest `WINDOW` steps. `first` are the actor's first."""

    def level(name: str, lines: Lines = latest) -> float:
        values = [line[name] for line in lines if line.get(name) is not None]
        return statistics.median(values) if len(values) == WINDOW else float("nan")

    kl, entropy, start = level("kl/mean"), level("actor/entropy"), level("actor/entropy", first)
    if kl > _RUNAWAY_KL_PER_TOKEN * level("completion/length"):
        advice = "Read some replies: the model may be gaming the reward. Raise kl.coef or lower the learning rate."
        yield "kl_runaway", f"KL is running away: {kl:.1f} nats a reply, more than one a token. {advice}"
    if kl < _NEGATIVE_KL and all((line["kl/mean"] or 0) < 0 for line in latest):
        advice = "Replies are not drawn from the actor's own distribution. Turn off rollout.top_k and rollout.top_p."
        yield "kl_negative", f"KL stays negative ({kl:.2f} nats a reply), which a true KL cannot. {advice}"
    if entropy < _COLLAPSED_ENTROPY_SHARE * start:
        advice = "The model has all but stopped exploring. Raise kl.coef or entropy_coef, or lower the learning rate."
        yield "entropy_collapse", f"Entropy has collapsed from {start:.2f} to {entropy:.2f} nats a token. {advice}"
    if (finished := level("completion/finished")) < 0.5:
        advice = "Unless that is intended, raise rollout.max_new_tokens or set unfinished_penalty."
        yield "cut_off", f"Most replies ({1 - finished:.0%}) are cut off at the length limit. {advice}"
    if (silent := level("groups/no_signal")) > 0.5:
        advice = "The task may be too easy or too hard. Raise rollout.samples_per_prompt or set resample_rounds."
        yield (
            "no_signal",
            f"In most groups ({silent:.0%}) all replies get the same reward, so they teach nothing. {advice}",
        )
    if latest and (unscored := latest[-1].get("reward/unscored")) and latest[-1].get("reward/mean") is None:
        yield "unscored", f"None of a step's {unscored} samples got a score, so the step changed nothing."
    if latest and (truncated := latest[-1].get("reward/truncated")):
        advice = "Raise RewardModel.max_tokens if the model has the positions."
        yield "truncated", f"{truncated} inputs were too long for the reward model and lost their beginning. {advice}"
    if latest and latest[-1].get("skipped_updates"):
        yield "not_finite", "A gradient was not finite, so its update was skipped."


class Watch:
    """Follows a run's metrics, and gives each kind of warning once."""

    def __init__(self) -> None:
        self._first: list[dict[str, Any]] = []
        self._latest: list[dict[str, Any]] = []
        self._given: set[str] = set()

    def add(self, line: dict[str, Any]) -> list[str]:
        self._latest = [*self._latest[1 - WINDOW :], line]
        if "actor/entropy" in line and len(self._first) < WINDOW:
            self._first.append(line)
        new = {kind: text for kind, text in current_warnings(self._first, self._latest) if kind not in self._given}
        self._given.update(new)
        return list(new.values())
