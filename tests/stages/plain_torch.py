"""PPO and the GRPO family in plain PyTorch, one sample at a time, as the papers give them."""

import statistics

import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from jaxrlhf import config
from tests.tiny import load_torch


def logits_of(model, prompt, reply):
    return model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]


def policy_of(model, prompt, reply, temperature=1.0, top_k=None, top_p=None):
    logits = logits_of(model, prompt, reply) / temperature
    if top_k or top_p:
        kept = TopPLogitsWarper(top_p or 1.0)(None, TopKLogitsWarper(top_k or logits.shape[1])(None, logits)).isfinite()
        kept[range(len(reply)), reply] = True
        logits = logits.masked_fill(~kept, -1e4)
    distribution = torch.distributions.Categorical(logits=logits)
    return distribution.log_prob(torch.tensor(reply)), distribution.entropy()


def scores_of(model, ids):
    return model.score(model.base_model(torch.tensor([ids])).last_hidden_state)[0, :, 0]


def sampled(values, line):
    return values[torch.tensor(line["completion_mask"]) > 0]


def earlier_turns(line):
    """Where each turn but the last ends among the sampled tokens, and its reward."""
    mask = line["completion_mask"]
    ends = [sum(mask[:place]) - 1 for place in range(1, len(mask)) if mask[place - 1] and not mask[place]]
    return zip(ends, line["turn_rewards"][:-1], strict=True)


class Trained:
    def __init__(self, model, options):
        self.model, self.options, self.gradients, self.losses = model, options, [], []
        matrices = [p for p in model.parameters() if p.ndim > 1]
        others = {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0}
        self.optimizer = torch.optim.AdamW(
            [{"params": matrices, "weight_decay": options.weight_decay}, others],
            lr=options.learning_rate,
            betas=(options.beta1, options.beta2),
            eps=options.epsilon,
        )

    def update(self, loss, extra=0):
        self.optimizer.zero_grad()
        (loss + extra).backward()
        named = self.model.named_parameters()
        self.gradients.append({name: p.grad.numpy().copy() for name, p in named if p.requires_grad})
        self.losses.append(loss.item())
        if self.options.max_grad_norm:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.options.max_grad_norm)
        self.optimizer.step()


def whiten(rows):
    every = torch.cat(rows)
    return [(row - every.mean()) / every.std(correction=0) for row in rows]


class PlainOnline:
    def __init__(self, settings):
        self.s = s = settings
        self.actor = Trained(load_torch(s.actor.path), s.actor.optimizer)
        self.reference = load_torch((s.reference or s.actor).path)
        self.teacher = load_torch(s.teacher.path).requires_grad_(False) if isinstance(s, config.Distill) else None
        self.is_ppo = isinstance(s, config.PPO)
        self.critic = Trained(load_torch(s.critic.path, "score"), s.critic.optimizer) if self.is_ppo else None
        self.in_reward = s.kl.placement == "reward" if s.kl.placement else self.is_ppo
        self.kl_coef, self.all_scores, self.kl, self.advantages, self.entropy = s.kl.coef, [], None, None, []

    def estimate(self, logprobs, reference):
        log_ratio = reference - logprobs
        estimates = {"k1": -log_ratio, "k2": log_ratio**2 / 2, "k3": log_ratio.exp() - 1 - log_ratio}
        return estimates[self.s.kl.estimator or ("k1" if self.in_reward else "k3")]

    def values(self, line):
        scores = scores_of(self.critic.model, line["prompt_ids"] + line["completion_ids"])
        return sampled(scores[len(line["prompt_ids"]) - 1 : -1], line)

    def policy(self, model, line):
        rollout = self.s.rollout
        truncation = (rollout.top_k, rollout.top_p) if self.s.truncation_correction is not False else ()
        found = policy_of(model, line["prompt_ids"], line["completion_ids"], rollout.temperature, *truncation)
        return [sampled(values, line) for values in found]

    def teacher_kl(self, line):
        both = [
            logits_of(model, line["prompt_ids"], line["completion_ids"]) for model in (self.actor.model, self.teacher)
        ]
        rows = min(logits.shape[1] for logits in both)
        own, taught = (torch.distributions.Categorical(logits=x[:, :rows] / self.s.rollout.temperature) for x in both)
        return torch.distributions.kl_divergence(own, taught)

    def average(self, rows):
        if self.s.loss_average == "sequence":
            return torch.stack([row.mean() for row in rows]).mean()
        tokens = torch.cat(rows)
        return (
            tokens.mean()
            if self.s.loss_average == "token"
            else tokens.sum() / len(rows) / self.s.rollout.max_new_tokens
        )

    def final_reward(self, line):
        s, reward = self.s, line["reward"]
        if s.normalize_rewards:
            reward = (reward - statistics.mean(self.all_scores)) / statistics.pstdev(self.all_scores)
        if s.reward_clip:
            reward = max(-s.reward_clip, min(s.reward_clip, reward))
        excess = len(line["completion_ids"]) - (s.rollout.max_new_tokens - s.overlong_tokens)
        if s.overlong_tokens and excess > 0:
            reward -= s.overlong_penalty * excess / s.overlong_tokens
        return reward - (0 if line["finished"] else s.unfinished_penalty)

    def gae(self, rewards, values):
        deltas = rewards + self.s.gamma * torch.cat([values[1:], torch.zeros(1)]) - values
        decay = self.s.gamma * self.s.gae_lambda
        return torch.stack([sum(decay**k * delta for k, delta in enumerate(deltas[t:])) for t in range(len(deltas))])

    def group_advantage(self, index, totals):
        size = self.s.rollout.samples_per_prompt
        group = [total for i, total in totals.items() if i // size == index // size]
        if len(group) == 1:
            return 0.0
        if self.s.advantage == "rloo":
            return totals[index] - (sum(group) - totals[index]) / (len(group) - 1)
        centered = totals[index] - statistics.mean(group)
        return centered if self.s.advantage == "dr_grpo" else centered / (statistics.stdev(group) + 1e-4)

    def gdpo(self, lines, rewards):
        size, totals = self.s.rollout.samples_per_prompt, {}
        for index, line in lines.items():
            group = [i for i in lines if i // size == index // size]
            penalties = {i: rewards[i].sum().item() - lines[i]["reward"] for i in group}
            totals[index] = penalties[index] - statistics.mean(penalties.values())
            for reward in self.s.rewards:
                values = [lines[i]["rewards"][reward.name] for i in group]
                deviations = (line["rewards"][reward.name] - statistics.mean(values)) / (
                    statistics.stdev(values) + 1e-4
                )
                totals[index] += reward.weight * deviations
        mean, deviation = statistics.mean(totals.values()), statistics.stdev(totals.values())
        return {index: (total - mean) / (deviation + 1e-4) for index, total in totals.items()}

    def step(self, step, samples, minibatches, texts=()):
        """`minibatches` lists each update's samples by index, and `texts` each update's pretraining ids."""
        s = self.s
        samples = samples if s.learns_from_rewards else [line | {"reward": 0.0} for line in samples]
        lines = {index: line for index, line in enumerate(samples) if line["reward"] == line["reward"]}
        self.all_scores += [line["reward"] for line in lines.values()]
        with torch.no_grad():
            old = [self.policy(self.actor.model, line)[0] for line in samples]
            reference = [self.policy(self.reference, line)[0] for line in samples]
            rewards = {i: -self.kl_coef * self.in_reward * self.estimate(old[i], reference[i]) for i in lines}
            for i, line in lines.items():
                rewards[i][-1] += self.final_reward(line)
                for end, reward in earlier_turns(line) if self.is_ppo and s.credit_turns is not False else ():
                    rewards[i][end] += reward
                    rewards[i][-1] -= reward
            if self.is_ppo:
                values = {i: self.values(line) for i, line in lines.items()}
                raw = {i: self.gae(rewards[i], values[i]) for i in lines}
                rows = whiten(list(raw.values()))
            elif s.advantage == "reinforce++":
                rows = (
                    whiten([row.flip(0).cumsum(0).flip(0) for row in rewards.values()])
                    if s.rewards
                    else rewards.values()
                )
            elif s.advantage == "gdpo":
                rows = [torch.full_like(rewards[i], value) for i, value in self.gdpo(lines, rewards).items()]
            else:
                totals = {i: row.sum().item() for i, row in rewards.items()}
                rows = [torch.full_like(rewards[i], self.group_advantage(i, totals)) for i in lines]
        self.advantages = dict(zip(lines, rows, strict=True))
        if self.teacher:
            lines = dict(enumerate(samples))
            self.advantages = {i: torch.zeros_like(old[i]) for i in lines} | self.advantages
        has_loss = [i for i, line in lines.items() if line["finished"] or not s.mask_unfinished]
        minibatches = [kept for chosen in minibatches if (kept := [i for i in chosen if i in has_loss])]
        for chosen in minibatches if self.is_ppo else ():
            self.critic.update(self.average([self.value_loss(lines[i], values[i], values[i] + raw[i]) for i in chosen]))
        for number, chosen in enumerate(() if self.is_ppo and step <= s.critic_warmup_steps else minibatches):
            found = {i: self.policy(self.actor.model, lines[i]) for i in chosen}
            moved = torch.cat([found[i][0] - old[i] for i in chosen])
            if s.max_update_kl and (moved.exp() - 1 - moved).mean() > s.max_update_kl:
                break
            self.entropy.append(torch.cat([entropy for _, entropy in found.values()]).mean().item())
            loss = self.actor_loss([(lines[i], *found[i], old[i], reference[i], self.advantages[i]) for i in chosen])
            self.actor.update(loss, s.pretrain.weight * self.language_loss(texts[number]) if s.pretrain else 0)
        self.kl = statistics.mean((a - b).sum().item() for a, b in zip(old, reference, strict=True))
        if s.kl.target:
            self.kl_coef *= 1 + max(-0.2, min(0.2, self.kl / s.kl.target - 1)) * len(samples) / s.kl.horizon

    def importance(self, old, line):
        s, weights = self.s, old.exp() / sampled(torch.tensor(line["logprobs"]), line).exp()
        by_default = hasattr(s.rollout.engine, "urls") or s.importance_mask or s.actor.dtype == "bfloat16"
        if not (s.importance_correction or (s.importance_correction is None and by_default)):
            return 1
        judged = weights if s.importance_mask == "token" else weights.prod() ** (1 / len(weights))
        is_kept = (s.importance_floor <= judged) & (judged <= s.importance_cap) if s.importance_mask else 1
        return is_kept * weights.clamp(max=s.importance_cap)

    def language_loss(self, texts):
        return -torch.cat([policy_of(self.actor.model, ids[:1], ids[1:])[0] for ids in texts]).mean()

    def value_loss(self, line, old, returns):
        values, clip = self.values(line), self.s.value_clip or float("inf")
        return torch.maximum((values - returns) ** 2, (values.clamp(old - clip, old + clip) - returns) ** 2) / 2

    def actor_loss(self, rows):
        return self.average([self.token_losses(*row) for row in rows])

    def token_losses(self, line, logprobs, entropy, old, reference, advantages):
        s = self.s
        ratio = (logprobs - old).exp() if s.ratio == "token" else (logprobs - old).mean().exp()
        gain = torch.minimum(ratio * advantages, ratio.clamp(1 - s.clip_low, 1 + s.clip_high) * advantages)
        if s.dual_clip:
            gain = torch.where(advantages < 0, torch.maximum(gain, s.dual_clip * advantages), gain)
        if s.policy_loss == "cispo":
            gain = ratio.clamp(max=1 + s.clip_high).detach() * advantages * logprobs
        if s.policy_loss == "sapo":
            tau = torch.where(advantages > 0, s.sapo_tau_positive, s.sapo_tau_negative)
            gain = 4 / tau * torch.sigmoid(tau * (ratio - 1)) * advantages
        penalty = 0 if self.in_reward else self.kl_coef * self.estimate(logprobs, reference)
        penalty = penalty * (logprobs - old).exp() if s.kl.unbiased else penalty
        taught = s.teacher_weight * self.teacher_kl(line) if self.teacher else 0
        return penalty + taught - self.importance(old, line) * gain - s.entropy_coef * entropy
