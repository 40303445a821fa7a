"""Frozen, typed configs. A config file's `get_config()` returns one of the stages."""

from jaxrlhf.config.engines import VLLM, JaxSampler
from jaxrlhf.config.offline import DPO, KTO, SFT, Offline, RewardTraining
from jaxrlhf.config.online import GRPO, PPO, Curriculum, Distill, Online
from jaxrlhf.config.parts import KL, Checkpoint, Critic, LoRA, Mesh, Model, Optimizer
from jaxrlhf.config.rewards import JudgeReward, RemoteReward, Reward, RewardFunction, RewardModel, SimilarityReward
from jaxrlhf.config.rollout import MCP, Rollout
from jaxrlhf.config.sources import Pretrain, Source
from jaxrlhf.config.stages import Stage
from jaxrlhf.config.tracking import WandB

__all__ = [
    "DPO",
    "GRPO",
    "KL",
    "KTO",
    "MCP",
    "PPO",
    "SFT",
    "VLLM",
    "Checkpoint",
    "Critic",
    "Curriculum",
    "Distill",
    "JaxSampler",
    "JudgeReward",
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
