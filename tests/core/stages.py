"""The stages that the core tests run."""

STAGES = ["PPO", "GRPO", "SFT", "RewardTraining", "DPO"]
