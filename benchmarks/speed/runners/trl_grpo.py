"""TRL's GRPO trainer."""

from typing import Any

import datasets
import transformers
import trl

from benchmarks.speed.job import Job, length_reward
from benchmarks.speed.recorder import Recorder
from benchmarks.speed.runners.trl_common import StepEnds, arguments, load


def run(job: Job, recorder: Recorder) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)
    options = trl.GRPOConfig(
        **arguments(job),
        max_steps=job.steps,
        num_generations=job.group_size,
        max_completion_length=job.new_tokens,
        temperature=job.temperature,
        beta=job.kl,
        shuffle_dataset=False,
        use_transformers_continuous_batching=job.continuous_batching,
    )
    texts = [tokenizer.decode(prompt) for batch in job.prompts() for prompt in batch]
    trainer = trl.GRPOTrainer(
        load(transformers.AutoModelForCausalLM, job.model, job),
        reward_funcs=length_reward,
        args=options,
        train_dataset=datasets.Dataset.from_dict({"prompt": texts}),
        processing_class=tokenizer,
        callbacks=[StepEnds(job, recorder)],
    )
    generate = trainer._generate_single_turn

    def counted(prompts: list[list[int]], *rest: Any, **named: Any) -> Any:
        found = generate(prompts, *rest, **named)
        recorder.samples += zip(prompts, map(len, found[0]), strict=True)
        return found

    trainer._generate_single_turn = counted
    recorder.time_calls(trainer, "_generate_single_turn", "generate")
    recorder.time_calls(trainer, "compute_loss", "actor forward")
    recorder.time_calls(trainer.accelerator, "backward", "actor backward")
    trainer.train()
