"""The stages that learn from their own samples: PPO, GRPO and distillation."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Literal

from jaxrlhf.config.checks import AboveOne, Checked, Count, Natural, NonNegative, Positive, ProperShare, Share
from jaxrlhf.config.engines import VLLM
from jaxrlhf.config.parts import KL, Critic, Model
from jaxrlhf.config.rewards import JudgeReward, Reward
from jaxrlhf.config.rollout import Rollout
from jaxrlhf.config.sources import Pretrain, Task, widest
from jaxrlhf.config.stages import Stage
from jaxrlhf.errors import UserError

Advantage = Literal["grpo", "dr_grpo", "rloo", "reinforce++", "gdpo"] | Callable[..., Any]


@dataclass(frozen=True, kw_only=True)
class Online(Stage):
    """What PPO, GRPO and distillation share."""

    _default_kl_placement: ClassVar[Literal["reward", "loss"]]

    steps: Count | None = None
    """Rounds of sampling, scoring and updating. Raise it to continue a finished run. None: by `epochs`, or else 100."""
    epochs: Positive | None = None
    """Passes over the prompts, unless `steps` is set."""
    actor: Model
    """The model to improve."""
    reference: Model | None = None
    """The model that KL is measured against. None: the actor as it starts."""
    rewards: Sequence[Reward] = ()
    """Summed by weight. There may be none where an environment or an agent gives them, or each source has its own."""
    rollout: Rollout = Rollout()
    """How completions are sampled."""
    kl: KL = KL()
    """The penalty for moving away from the reference."""
    pretrain: Pretrain | None = None
    """A language-model loss to mix into the actor's update."""
    eval_greedy: bool = False
    """Evaluate on the likeliest token at each step, rather than on samples."""
    eval_fraction: ProperShare = 0.0
    """The share of `data` to hold out, split by prompt, where there is no `eval_data`."""
    eval_samples: Count = 1
    """Completions of each held-out prompt. With several, pass@k is measured too."""
    eval_temperature: NonNegative | None = None
    """The temperature of held-out samples. None: the rollout's."""
    pass_reward: str | None = None
    """The reward, or NAME/PART of one, that says whether a completion is right. None: the weighted sum."""
    pass_threshold: float = 1.0
    """A completion is right, for pass@k, if that reward is at least this."""
    keep_rollouts: Count | None = None
    """How many of the latest steps keep their file in `rollouts/`, beside step 1. None: all."""
    mixing: Literal["batch", "stream"] = "batch"
    """Sources keep their proportions exactly in each batch, or only over the whole stream."""
    update_epochs: Count = 1
    """Passes over each step's samples."""
    minibatches: Count = 1
    """Optimiser updates in each pass."""
    max_update_kl: Positive | None = None
    """Skip a step's remaining updates once the actor is this many nats per token from where it began the step."""
    policy_loss: Literal["ppo", "cispo", "sapo"] | Callable[..., Any] = "ppo"
    """Each token's loss. A function takes `jaxrlhf.LossInputs`, and is written in JAX."""
    clip_low: Share = 0.2
    """The probability ratio is clipped below at 1 - clip_low."""
    clip_high: NonNegative = 0.2
    """The probability ratio is clipped above at 1 + clip_high. That is CISPO's cap too."""
    dual_clip: AboveOne | None = None
    """Caps the ratio where the advantage is negative."""
    sapo_tau_positive: Positive = 1.0
    """How fast SAPO's gate closes as the ratio leaves 1, where the advantage is positive."""
    sapo_tau_negative: Positive = 1.05
    """The same, where it is negative."""
    ratio: Literal["token", "sequence"] = "token"
    """Clip each token's ratio, or each completion's geometric mean of them (GSPO)."""
    importance_correction: bool | None = None
    """Weigh each token by the ratio of the trainer's probability to the sampler's. None: on if they can differ."""
    importance_cap: AboveOne = 2.0
    """The most that this weight can be."""
    importance_mask: Literal["token", "sequence"] | None = None
    """Drop a token whose weight is out of bounds, or a completion whose weights' geometric mean is."""
    importance_floor: ProperShare = 0.5
    """The lower of those bounds. The upper is importance_cap."""
    truncation_correction: bool | None = None
    """Train the distribution that rollout.top_k and top_p leave, which is the one that samples. None: yes."""
    entropy_coef: NonNegative = 0.0
    """The weight of the entropy bonus."""
    loss_average: Literal["token", "sequence", "constant"] = "token"
    """Weigh all tokens alike, or all completions alike, or divide by samples x the token limit (Dr. GRPO)."""
    reward_clip: Positive | None = None
    """Clip the reward to plus or minus this, after normalising."""
    normalize_rewards: bool = False
    """Standardise the reward by its running mean and deviation."""
    unfinished_penalty: NonNegative = 0.0
    """Taken from the reward of a completion that is cut off."""
    mask_unfinished: bool = False
    """Leave completions that are cut off out of the loss. In GRPO, their rewards still count in the baseline."""
    overlong_tokens: Natural = 0
    """A penalty grows over this many last tokens before an episode's limit of sampled tokens (DAPO)."""
    overlong_penalty: NonNegative = 1.0
    """What that penalty reaches at the limit."""

    @property
    def tasks(self) -> list[Task]:
        """One for each source of `data`, then of `eval_data`. A prompt's `task` is its place here."""
        return [Task.of(source, self.rollout, self.rewards) for source in (*self.data, *self.eval_data)]

    @property
    def trained_tasks(self) -> list[Task]:
        return self.tasks[: len(self.data)]

    @property
    def widest_rollout(self) -> Rollout:
        return widest([task.rollout for task in self.tasks])

    @property
    def updates_once(self) -> bool:
        return self.update_epochs == self.minibatches == 1

    @property
    def total_steps(self) -> int:
        """The run's length. It is right only once `epochs` has been turned into `steps`."""
        return self.steps or 100

    def corrects_for_sampler(self, dtype: str) -> bool:
        """`dtype` is the actor's. Below float32, decoding and the training pass round too differently to agree."""
        if self.importance_correction is not None:
            return self.importance_correction
        return not self.rollout.is_on_policy or dtype != "float32" or bool(self.importance_mask)

    @property
    def trains_truncated(self) -> bool:
        return self.rollout.truncates and self.truncation_correction is not False

    @property
    def sampler_matches_trainer(self) -> bool:
        """Whether their log-probabilities are the same, but for rounding."""
        return self.rollout.matches_trainer or (self.trains_truncated and self.rollout.is_on_policy)

    @property
    def held_out_temperature(self) -> float:
        """0 stands for the likeliest token."""
        given = 0.0 if self.eval_greedy else self.eval_temperature
        return self.rollout.temperature if given is None else given

    @property
    def learns_from_rewards(self) -> bool:
        return any(task.is_rewarded for task in self.trained_tasks)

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
        for task in self.tasks:
            self._check_task(task)
        if self.kl_placement == "loss" and self.kl_estimator == "k1":
            raise UserError(
                "k1 in the loss has an expected gradient of zero, so it would not hold the actor back. "
                "Set kl.estimator to 'k2' or 'k3', or kl.placement to 'reward'."
            )
        samples = self.rollout.prompts_per_step * self.rollout.samples_per_prompt
        if self.minibatches > samples:
            raise UserError(f"{stage}.minibatches is {self.minibatches}, but a step has only {samples} samples.")
        self._check_objective()
        self._check_evaluation()

    def _check_task(self, task: Task) -> None:
        stage = type(self).__name__
        title = task.source.title
        if not (task.rewards or task.brings_reward or isinstance(self, Distill)):
            raise UserError(
                f"{stage}.rewards needs at least one reward, unless each source has its own. {title} has none."
            )
        engine = self.rollout.engine
        judges = [reward.url for reward in task.rewards if isinstance(reward, JudgeReward)]
        if isinstance(engine, VLLM) and any(map(engine.serves, judges)):
            raise UserError(
                "A JudgeReward's url is one of VLLM.urls. The run replaces that server's weights, so the actor would "
                "grade itself. Give the judge a server of its own."
            )
        if task.rollout.has_turns and task.source.continue_final_message:
            raise UserError("continue_final_message cannot be used with tools or an environment.")
        if self.overlong_tokens > task.rollout.sampled_tokens:
            raise UserError(
                f"{stage}.overlong_tokens cannot be more than rollout.max_new_tokens, as it is for {title}."
            )

    def _check_objective(self) -> None:
        if self.kl.unbiased and (self.kl_placement, self.kl_estimator) != ("loss", "k3"):
            raise UserError("KL.unbiased corrects k3 in the loss. Set kl.placement to 'loss', and no other estimator.")
        if self.kl.reference_ema is not None and self.reference:
            raise UserError("With KL.reference_ema the reference is an average of the actor. Leave `reference` out.")
        if self.kl.reference_ema is not None and not (self.kl.coef or callable(self.policy_loss)):
            raise UserError("KL.reference_ema has no effect without a KL penalty. Set kl.coef above 0.")
        if self.importance_mask and self.importance_correction is False:
            raise UserError("importance_mask is a part of the importance correction, which is switched off.")
        if self.truncation_correction and not self.rollout.truncates:
            raise UserError("truncation_correction needs rollout.top_k or rollout.top_p.")
        if self.dual_clip and self.policy_loss != "ppo":
            raise UserError("dual_clip belongs to policy_loss='ppo', and no other loss would use it.")

    def _check_evaluation(self) -> None:
        temperature = self.held_out_temperature
        if self.eval_greedy and self.eval_temperature:
            raise UserError("eval_greedy takes the likeliest token, so it cannot go with an eval_temperature.")
        if self.eval_samples > 1 and not temperature:
            raise UserError("Greedy completions are all the same, so eval_samples needs a temperature above 0.")
        if temperature and isinstance(self.rollout.engine, VLLM) and not 0.01 <= temperature <= 2:
            raise UserError(f"vLLM samples at temperatures from 0.01 to 2, not {temperature:g} (eval_temperature).")


@dataclass(frozen=True, kw_only=True)
class PPO(Online):
    """Proximal policy optimisation, with a learned critic."""

    _default_kl_placement = "reward"
    usual_critic_rate: ClassVar[float] = 1e-5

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
    credit_turns: bool | None = None
    """Put an environment's reward for a turn at that turn's end. False: at the episode's end. None: True."""


@dataclass(frozen=True)
class Curriculum(Checked):
    """Leaves solved prompts out for a while. Other prompts of their source take their places."""

    solved_at: float = 1.0
    """A prompt is solved by a group in which every sample's reward is at least this."""
    _: KW_ONLY
    rest: Count = 50
    """Steps for which it is then left out. When all of a source's prompts rest, the oldest come back."""


@dataclass(frozen=True, kw_only=True)
class GRPO(Online):
    """Policy optimisation without a critic: completions are judged against the other completions of the step."""

    _default_kl_placement = "loss"

    rollout: Rollout = Rollout(16, samples_per_prompt=8)
    """How completions are sampled."""
    advantage: Advantage = "grpo"
    """How rewards become advantages. A function takes `rewards`, [groups, samples], and gives the same shape."""
    resample_rounds: Natural = 0
    """Replace groups whose rewards are all equal with new prompts, up to this many times a step (DAPO)."""
    curriculum: Curriculum | None = None
    """Leaves out the prompts that the model has solved, for a while."""

    def _check(self) -> None:
        super()._check()
        if self.curriculum and not self.learns_from_rewards:
            raise UserError("A curriculum finds solved prompts by their reward, so it needs a reward with a weight.")
        compares = self.advantage in ("grpo", "dr_grpo", "rloo", "gdpo") or self.resample_rounds
        if self.rollout.samples_per_prompt < 2 and compares:
            raise UserError(
                "GRPO compares completions of one prompt, so rollout.samples_per_prompt must be at least 2."
            )
        if self.advantage == "gdpo" and (self.normalize_rewards or self.reward_clip):
            raise UserError(
                "advantage='gdpo' normalises each reward itself, so it takes no normalize_rewards or reward_clip."
            )


@dataclass(frozen=True, kw_only=True)
class Distill(GRPO):
    """On-policy distillation: on its own samples, the actor learns a frozen teacher's distribution."""

    teacher: Model
    """Any model with the actor's vocabulary."""
    teacher_weight: Positive = 1.0
    """Multiplies each token's KL(actor || teacher) in the loss."""
    rewards: Sequence[Reward] = ()
    """If given, their policy loss is added."""
    rollout: Rollout = Rollout()
    """How completions are sampled."""
    kl: KL = KL(0.0)
    """The penalty for moving away from the reference."""
    advantage: Advantage = "reinforce++"
    """How rewards become advantages. This one needs no groups."""

    def _check(self) -> None:
        super()._check()
        if self.resample_rounds and not self.learns_from_rewards:
            raise UserError("resample_rounds replaces groups whose rewards are equal, so it needs rewards.")
