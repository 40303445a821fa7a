"""TRL's GRPO trainer."""

from typing import Any

import datasets
import transformers
import trl

from benchmarks.comparison import agent_task
from benchmarks.comparison.job import Job, length_reward
from benchmarks.comparison.recorder import Recorder
from benchmarks.comparison.runners.trl_common import StepEnds, arguments, load

# TRL knows no response template for Granite.
_CALL = {"open": "<tool_call>", "close": "</tool_call>", "content": "json", "repeats": True}
_GRANITE = {
    "defaults": {"role": "assistant"},
    "start_anchor": "assistant<|end_of_role|>",
    "fields": {
        "tool_calls": _CALL | {"transform": {"type": "function", "function": "{content}"}},
        "content": {"close": "<|end_of_text|>"},
    },
}


def run(job: Job, recorder: Recorder) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)
    is_agent = job.workload == "agent"
    options = trl.GRPOConfig(
        **arguments(job),
        max_steps=job.steps,
        num_generations=job.group_size,
        max_completion_length=agent_task.EPISODE_TOKENS if is_agent else job.new_tokens,
        max_tool_calling_iterations=agent_task.MAX_TURNS - 1,
        temperature=job.temperature,
        beta=job.kl,
        shuffle_dataset=False,
        use_transformers_continuous_batching=job.continuous_batching,
    )
    texts = [tokenizer.decode(prompt) for batch in job.prompts() for prompt in batch]
    if is_agent:
        tokenizer.response_template = _GRANITE
        texts = [[{"role": "user", "content": q}] for text in texts for q in agent_task.QUESTIONS if q in text]
    trainer = trl.GRPOTrainer(
        load(transformers.AutoModelForCausalLM, job.model, job),
        reward_funcs=length_reward,
        args=options,
        train_dataset=datasets.Dataset.from_dict({"prompt": texts}),
        processing_class=tokenizer,
        tools=[agent_task.locker_code] if is_agent else None,
        callbacks=[StepEnds(job, recorder)],
    )
    generate = trainer._generate

    def counted(*given: Any, **named: Any) -> Any:
        found = generate(*given, **named)
        recorder.samples += zip(found[0], map(len, found[1]), strict=True)
        return found

    trainer._generate = counted
    recorder.time_calls(trainer, "_generate", "generate")
    recorder.time_calls(trainer, "compute_loss", "actor forward")
    recorder.time_calls(trainer.accelerator, "backward", "actor backward")
    trainer.train()
