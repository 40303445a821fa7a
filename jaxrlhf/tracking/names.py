"""Metric names that both the rewards and the report must know."""

REWARD_STATISTICS = ("mean", "std", "unscored", "truncated")  # Any other name under `reward/` is a reward's own.
