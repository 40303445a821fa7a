"""Tunix's PPO and GRPO learners."""

from typing import Any

import jax
import numpy as np
import optax
import transformers
from flax import nnx
from tunix.rl import rl_cluster
from tunix.rl.grpo.grpo_learner import GRPOConfig, GRPOLearner
from tunix.rl.ppo.ppo_learner import PPOConfig, PPOLearner
from tunix.rl.rollout.base_rollout import RolloutConfig

from benchmarks.speed.job import Job, length_reward
from benchmarks.speed.recorder import Recorder
from benchmarks.speed.runners.tunix_models import Critic, load_llama


def run(job: Job, recorder: Recorder) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(job.spare_id(tokenizer.vocab_size))
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]).reshape(1, 1), ("fsdp", "tp"))
    engine = rl_cluster.RLEngine(
        actor=load_llama(job.model, mesh),
        reference=load_llama(job.model, mesh),
        critic=Critic(load_llama(job.model, mesh), mesh) if job.kind == "ppo" else None,
        tokenizer=tokenizer,
        cluster_config=_cluster(job, mesh),
    )
    if job.kind == "ppo":
        learner = PPOLearner(engine, PPOConfig(beta=job.kl, kl_method="kl"), length_reward)
    else:
        options = GRPOConfig(num_generations=job.group_size, beta=job.kl, kl_loss_mode="low_var_kl")
        learner = GRPOLearner(engine, options, length_reward)
    _count_samples(job, recorder, engine)
    _time_phases(job, recorder, engine)
    _end_steps(recorder, learner)
    recorder.begin()
    with mesh:
        learner.train([{"prompts": np.array(tokenizer.batch_decode(batch))} for batch in job.prompts()])
    if not len(recorder.steps) == engine.actor_trainer.train_steps == job.steps:
        raise RuntimeError(f"Tunix made {engine.actor_trainer.train_steps} updates in {len(recorder.steps)} steps.")
    recorder.save(["google-tunix", "jax", "flax"])


def _cluster(job: Job, mesh: jax.sharding.Mesh) -> rl_cluster.ClusterConfig:
    def adam(rate: float) -> optax.GradientTransformation:
        return optax.chain(optax.clip_by_global_norm(1.0), optax.adam(rate))

    prompts = max(job.microbatch // job.group_size, 1)  # Its sizes count prompts, each with its whole group.
    longest = max(len(prompt) for batch in job.prompts() for prompt in batch)  # It pads every prompt to this.
    return rl_cluster.ClusterConfig(
        role_to_mesh=dict.fromkeys(rl_cluster.Role, mesh),
        training_config=rl_cluster.RLTrainingConfig(
            actor_optimizer=adam(job.rate),
            critic_optimizer=adam(job.critic_rate),
            max_steps=job.steps,
            eval_every_n_steps=job.steps,
            mini_batch_size=job.batch_size,
            train_micro_batch_size=prompts,
            compute_logps_micro_batch_size=prompts,
            rollout_micro_batch_size=job.batch_size,
            compute_logps_chunk_size=job.new_tokens,  # With this, the update makes no logits for the prompt.
        ),
        rollout_config=RolloutConfig(
            max_tokens_to_generate=job.new_tokens,
            max_prompt_length=longest,
            kv_cache_size=longest + job.new_tokens,
            temperature=job.temperature,
            eos_tokens=job.stop_ids,
        ),
    )


def _count_samples(job: Job, recorder: Recorder, engine: Any) -> None:
    generate, pad_id = engine.generate, engine.rollout.pad_id()

    def counted(*arguments: Any, **options: Any) -> Any:
        found = generate(*arguments, **options)
        for prompt, reply in zip(found.left_padded_prompt_tokens, found.tokens, strict=True):
            length = min(len(reply) + 1, job.new_tokens)  # Its completions come without their stop token.
            recorder.samples.append((prompt[prompt != pad_id].tolist(), length))
        return found

    engine.generate = counted


def _time_phases(job: Job, recorder: Recorder, engine: Any) -> None:
    def updated(trainer: Any) -> Any:
        return lambda _: jax.block_until_ready(nnx.state(trainer.model))

    recorder.time_calls(engine, "generate", "generate")
    recorder.time_calls(engine, "get_ref_per_token_logps", "reference", jax.block_until_ready)
    recorder.time_calls(engine, "update_actor", "actor", updated(engine.actor_trainer))
    if job.kind == "ppo":
        recorder.time_calls(engine, "get_old_per_token_logps", "old log-probabilities", jax.block_until_ready)
        recorder.time_calls(engine, "get_values", "values", jax.block_until_ready)
        recorder.time_calls(engine, "update_critic", "critic", updated(engine.critic_trainer))


def _end_steps(recorder: Recorder, learner: Any) -> None:
    step, compiling = learner._run_global_step, []

    def on_event(event: str, seconds: float, **_: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            compiling.append((event, seconds))

    def recorded(*arguments: Any, **options: Any) -> None:
        step(*arguments, **options)
        count = sum(event.endswith("backend_compile_duration") for event, _ in compiling)
        recorder.end_step(compilations=count, compile_seconds=sum(seconds for _, seconds in compiling))
        compiling.clear()

    jax.monitoring.register_event_duration_secs_listener(on_event)
    learner._run_global_step = recorded
