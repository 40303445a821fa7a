"""TRL's PPO trainer."""

import contextlib
from typing import Any

import datasets
import torch
import transformers
from trl.experimental.ppo import PPOConfig, PPOTrainer, ppo_trainer

from benchmarks.comparison.job import Job
from benchmarks.comparison.recorder import Recorder
from benchmarks.comparison.runners.trl_common import StepEnds, TargetReached, arguments, load

_LANGUAGE, _CLASSIFIER = transformers.AutoModelForCausalLM, transformers.AutoModelForSequenceClassification


def run(job: Job, recorder: Recorder) -> None:
    assert job.reward_model and job.stop_ids
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model, padding_side="left")
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(job.spare_id(tokenizer.vocab_size))
    options = PPOConfig(
        **arguments(job),
        total_episodes=job.steps * job.batch_size,
        local_rollout_forward_batch_size=job.batch_size,  # It is also the batch that decodes together.
        num_ppo_epochs=1,
        num_sample_generations=0,
        response_length=job.new_tokens,
        stop_token_id=job.stop_ids[0],
        temperature=job.temperature,
        kl_coef=job.kl,
    )
    actor, reference = load(_LANGUAGE, job.model, job), load(_LANGUAGE, job.model, job)
    critic, judge = load(_CLASSIFIER, job.model, job, num_labels=1), load(_CLASSIFIER, job.reward_model, job)
    torch.nn.init.zeros_(critic.score.weight)  # As ours starts. A random head's noise would slow its learning.
    actor, critic = actor.to(options.device), critic.to(options.device)
    groups = [{"params": actor.parameters(), "lr": job.rate}, {"params": critic.parameters(), "lr": job.critic_rate}]
    trainer = PPOTrainer(
        options,
        tokenizer,
        actor,
        reference,
        judge,
        datasets.Dataset.from_list([row for batch in job.batches for row in batch]),
        critic,
        optimizers=(torch.optim.AdamW(groups, weight_decay=0, fused=True), None),
        callbacks=[StepEnds(job, recorder)],
    )
    trainer.dataloader = [trainer.data_collator(batch) for batch in job.batches]  # Its own always shuffles.
    if job.reward_label:
        _score_as_text(job, judge, tokenizer)
    _count_samples(job, recorder)
    recorder.time_calls(ppo_trainer, "batch_generation", "generate")
    recorder.time_calls(ppo_trainer, "get_reward", "values and reward")
    recorder.time_calls(reference, "forward", "reference")
    recorder.time_calls(trainer.model, "forward", "update forward")
    recorder.time_calls(trainer.accelerator, "backward", "update backward")
    with contextlib.suppress(TargetReached):
        trainer.train()
    if job.target is not None:
        trainer.save_model()


def _count_samples(job: Job, recorder: Recorder) -> None:
    generate = ppo_trainer.batch_generation

    def counted(model: Any, queries: torch.Tensor, size: int, pad_id: int, settings: Any) -> Any:
        sequences, logits = generate(model, queries, size, pad_id, settings)
        for query, reply in zip(queries.tolist(), sequences[:, queries.shape[1] :].tolist(), strict=True):
            length = next((place + 1 for place, token in enumerate(reply) if token in job.stop_ids), len(reply))
            recorder.samples.append(([token for token in query if token != pad_id], length))
        return sequences, logits

    ppo_trainer.batch_generation = counted


def _score_as_text(job: Job, judge: Any, tokenizer: Any) -> None:
    """The trainer hands a reward model the actor's ids, which a classifier with its own vocabulary cannot read."""
    from_ids, own_tokenizer = ppo_trainer.get_reward, transformers.AutoTokenizer.from_pretrained(job.reward_model)

    def get_reward(model: Any, sequences: torch.Tensor, pad_id: int, context_length: int) -> Any:
        if model is not judge:
            return from_ids(model, sequences, pad_id, context_length)
        texts = [tokenizer.decode(row[row != pad_id], skip_special_tokens=True) for row in sequences]
        logits = judge(**own_tokenizer(texts, padding=True, return_tensors="pt").to(judge.device)).logits
        return None, logits.softmax(-1)[:, judge.config.label2id[job.reward_label]], None

    ppo_trainer.get_reward = get_reward
