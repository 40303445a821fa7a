"""One config class for each stage. The type of a config decides what `train` runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

from jaxrlhf.config.checks import AboveOne, Checked, Count, Natural, NonNegative, Positive, ProperShare, Seed, Share
from jaxrlhf.config.engines import VLLM
from jaxrlhf.config.parts import KL, Checkpoint, Critic, Mesh, Model, Pretrain, Rollout, Source
from jaxrlhf.config.rewards import Reward
from jaxrlhf.config.tracking import WandB
from jaxrlhf.errors import UserError


@dataclass(frozen=True)
class _Located(Checked):
    run_dir: str
    """The folder for checkpoints, logs and the export. Running again resumes from it."""


@dataclass(frozen=True, kw_only=True)
class Stage(_Located):
    """What every stage has."""

    data: Sequence[Source]
    """What to train on."""
    eval_data: Sequence[Source] = ()
    """Held-out rows, evaluated before the first step, at intervals and after the last."""
    eval_every: Count | None = None
    """Steps between evaluations. None: only at the start and the end."""
    seed: Seed = 0
    """Decides data order, samples and new weights."""
    microbatch_tokens: Count | None = None
    """Tokens in one pass of each data-parallel shard. Changes memory and speed only. None: 448 on CPU, else 4096."""
    mesh: Mesh = Mesh()
    """How devices share the work."""
    checkpoint: Checkpoint = Checkpoint()
    """When the state is saved."""
    wandb: WandB | None = None
    """Also send the metrics to Weights & Biases."""

    def _check(self) -> None:
        if not self.data:
            raise UserError(f"{type(self).__name__}.data needs at least one config.Source.")
        if not self.run_dir:
            raise UserError(f"{type(self).__name__}.run_dir must name a folder.")


@dataclass(frozen=True, kw_only=True)
class Online(Stage):
    """What PPO and GRPO share."""

    _default_kl_placement: ClassVar[Literal["reward", "loss"]]

    steps: Count = 100
    """Rounds of sampling, scoring and updating. Raise it to continue a finished run."""
    actor: Model
    """The model to improve."""
    reference: Model | None = None
    """The model that KL is measured against. None: the actor as it starts."""
    rewards: Sequence[Reward]
    """Summed by weight."""
    rollout: Rollout = Rollout()
    """How replies are sampled."""
    kl: KL = KL()
    """The penalty for moving away from the reference."""
    pretrain: Pretrain | None = None
    """A language-model loss to mix into the actor's update."""
    eval_greedy: bool = False
    """Evaluate on the likeliest token at each step, rather than on samples."""
    mixing: Literal["batch", "stream"] = "batch"
    """Sources keep their proportions exactly in each batch, or only over the whole stream."""
    update_epochs: Count = 1
    """Passes over each step's samples."""
    minibatches: Count = 1
    """Optimiser updates in each pass."""
    max_update_kl: Positive | None = None
    """Skip a step's remaining updates once the actor is this many nats a token from the one that sampled."""
    clip_low: Share = 0.2
    """The probability ratio is clipped below at 1 - clip_low."""
    clip_high: NonNegative = 0.2
    """The probability ratio is clipped above at 1 + clip_high."""
    dual_clip: AboveOne | None = None
    """Caps the ratio where the advantage is negative."""
    ratio: Literal["token", "sequence"] = "token"
    """Clip each token's ratio, or each reply's geometric mean of them (GSPO)."""
    importance_correction: bool | None = None
    """Weigh each token by the trainer's probability over the sampler's. None: with vLLM only."""
    importance_cap: AboveOne = 2.0
    """The most that this weight can be."""
    entropy_coef: NonNegative = 0.0
    """The weight of the entropy bonus."""
    loss_average: Literal["token", "sequence", "constant"] = "token"
    """Weigh all tokens alike, or all replies alike, or divide by samples x max_new_tokens (Dr. GRPO)."""
    reward_clip: Positive | None = None
    """Clip the reward to plus or minus this, after normalising."""
    normalize_rewards: bool = False
    """Standardise the reward by its running mean and deviation."""
    unfinished_penalty: NonNegative = 0.0
    """Taken from the reward of a reply that is cut off."""
    overlong_tokens: Natural = 0
    """A penalty grows over this many last tokens before max_new_tokens (DAPO)."""
    overlong_penalty: NonNegative = 1.0
    """What that penalty reaches at max_new_tokens."""

    @property
    def updates_once(self) -> bool:
        return self.update_epochs == self.minibatches == 1

    @property
    def corrects_for_sampler(self) -> bool:
        wanted = self.importance_correction
        return isinstance(self.rollout.engine, VLLM) if wanted is None else wanted

    @property
    def kl_placement(self) -> Literal["reward", "loss"]:
        return self.kl.placement or self._default_kl_placement

    @property
    def kl_in_reward(self) -> bool:
        return self.kl.coef > 0 and self.kl_placement == "reward"

    @property
    def kl_estimator(self) -> Literal["k1", "k2", "k3"]:
        return self.kl.estimator or ("k1" if self.kl_placement == "reward" else "k3")

    def _check(self) -> None:
        super()._check()
        stage = type(self).__name__
        if not self.rewards:
            raise UserError(f"{stage}.rewards needs at least one reward.")
        if self.kl_placement == "loss" and self.kl_estimator == "k1":
            raise UserError(
                "k1 in the loss has an expected gradient of zero, so it would not hold the actor back. "
                "Set kl.estimator to 'k2' or 'k3', or kl.placement to 'reward'."
            )
        samples = self.rollout.prompts_per_step * self.rollout.samples_per_prompt
        if self.minibatches > samples:
            raise UserError(f"{stage}.minibatches is {self.minibatches}, but a step has only {samples} samples.")
        if self.overlong_tokens > self.rollout.max_new_tokens:
            raise UserError(f"{stage}.overlong_tokens cannot be more than rollout.max_new_tokens.")
        if self.checkpoint.keep_best and not self.eval_data:
            raise UserError("checkpoint.keep_best needs eval_data to tell which step is best.")


@dataclass(frozen=True, kw_only=True)
class PPO(Online):
    """Proximal policy optimisation, with a learned critic."""

    _default_kl_placement = "reward"

    critic: Critic = Critic()
    """The value model."""
    critic_warmup_steps: Natural = 0
    """First steps in which only the critic learns."""
    gamma: Share = 1.0
    """The discount for each token."""
    gae_lambda: Share = 0.95
    """GAE's trade of bias (0) against variance (1)."""
    value_clip: Positive | None = 0.2
    """How far a value may move from its old one within a step. None: no clipping."""


@dataclass(frozen=True, kw_only=True)
class GRPO(Online):
    """Policy optimisation without a critic: replies are judged against the other replies of the step."""

    _default_kl_placement = "loss"

    rollout: Rollout = Rollout(16, samples_per_prompt=8)
    """How replies are sampled."""
    advantage: Literal["grpo", "dr_grpo", "rloo", "reinforce++"] = "grpo"
    """How rewards become advantages."""
    resample_rounds: Natural = 0
    """Replace groups whose rewards are all equal with new prompts, up to this many times a step (DAPO)."""

    def _check(self) -> None:
        super()._check()
        if self.rollout.samples_per_prompt < 2 and (self.advantage != "reinforce++" or self.resample_rounds):
            raise UserError("GRPO compares replies to one prompt, so rollout.samples_per_prompt must be at least 2.")


@dataclass(frozen=True, kw_only=True)
class Offline(Stage):
    """What SFT, reward training and DPO share."""

    model: Model
    """The model to start from."""
    batch_size: Count = 32
    """Examples in a step, over all devices."""
    epochs: Positive = 1.0
    """Passes over the data, unless `steps` is set."""
    steps: Count | None = None
    """Optimiser updates. None: as many as `epochs` takes."""
    max_tokens: Count = 1024
    """Longer examples are dropped and counted. Plain `text` is split into pieces instead."""
    eval_fraction: ProperShare = 0.0
    """The share of `data` to hold out, split by prompt, where there is no `eval_data`."""

    def _check(self) -> None:
        super()._check()
        if any(source.weight != 1 for source in self.data):
            raise UserError(f"{type(self).__name__} sees each row once an epoch, so its sources take no weight.")
        if self.checkpoint.keep_best and not (self.eval_data or self.eval_fraction):
            raise UserError("checkpoint.keep_best needs eval_data or eval_fraction to tell which step is best.")


@dataclass(frozen=True, kw_only=True)
class SFT(Offline):
    """Supervised fine-tuning, with loss on the replies only."""


@dataclass(frozen=True, kw_only=True)
class RewardTraining(Offline):
    """Trains a reward model on chosen and rejected replies."""

    eval_fraction: ProperShare = 0.1
    """The share of `data` to hold out, split by prompt, where there is no `eval_data`."""
    loss: Literal["log_sigmoid", "log_sig", "log_exp"] = "log_sigmoid"
    """Three names for one loss: -log sigmoid(chosen - rejected - margin)."""
    margin_column: str | None = None
    """The column that says by how much the chosen reply should win."""
    center_coef: NonNegative = 0.0
    """The weight of (chosen + rejected)^2, which keeps scores around 0."""


@dataclass(frozen=True, kw_only=True)
class DPO(Offline):
    """Direct preference optimisation on chosen and rejected replies."""

    reference: Model | None = None
    """The model that log-probabilities are compared with. None: the model as it starts."""
    beta: Positive = 0.1
    """Higher keeps the model closer to the reference."""
    loss: Literal["dpo", "ipo"] = "dpo"
    """DPO's log-sigmoid loss, or IPO's squared one."""
