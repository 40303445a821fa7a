"""Frozen, typed configs. A config file's `get_config()` returns one of the stages."""

from jaxrlhf.config.engines import VLLM, JaxSampler
from jaxrlhf.config.parts import (
    KL,
    Checkpoint,
    Critic,
    LoRA,
    Mesh,
    Model,
    Optimizer,
    Pretrain,
    Rollout,
    Source,
)
from jaxrlhf.config.rewards import RemoteReward, Reward, RewardFunction, RewardModel, SimilarityReward
from jaxrlhf.config.stages import DPO, GRPO, PPO, SFT, Offline, Online, RewardTraining, Stage
from jaxrlhf.config.tracking import WandB

__all__ = [
    "DPO",
    "GRPO",
    "KL",
    "PPO",
    "SFT",
    "VLLM",
    "Checkpoint",
    "Critic",
    "JaxSampler",
    "LoRA",
    "Mesh",
    "Model",
    "Offline",
    "Online",
    "Optimizer",
    "Pretrain",
    "RemoteReward",
    "Reward",
    "RewardFunction",
    "RewardModel",
    "RewardTraining",
    "Rollout",
    "SimilarityReward",
    "Source",
    "Stage",
    "WandB",
]
