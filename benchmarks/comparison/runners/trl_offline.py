"""TRL's SFT and reward trainers."""

import datasets
import transformers
import trl

from benchmarks.comparison.job import Job
from benchmarks.comparison.recorder import Recorder
from benchmarks.comparison.runners.trl_common import StepEnds, arguments, load


def run(job: Job, recorder: Recorder) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)
    # Within a step, like lengths go together, which leaves the least padding.
    rows = [row for batch in job.batches for row in sorted(batch, key=lambda row: max(map(len, row.values())))]
    common = arguments(job) | {"max_steps": job.steps, "max_length": None, "train_sampling_strategy": "sequential"}
    if job.kind == "sft":
        model = load(transformers.AutoModelForCausalLM, job.model, job)
        make, options = trl.SFTTrainer, trl.SFTConfig(**common, padding_free=job.microbatch > 1)
    else:
        model = load(transformers.AutoModelForSequenceClassification, job.model, job, num_labels=1)
        make, options = trl.RewardTrainer, trl.RewardConfig(**common)
    trainer = make(
        model,
        options,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
        callbacks=[StepEnds(job, recorder)],
    )
    recorder.time_calls(trainer, "compute_loss", "forward")
    recorder.time_calls(trainer.accelerator, "backward", "backward")
    trainer.train()
    if trainer._total_train_tokens != sum(step["tokens"] for step in recorder.steps):
        raise RuntimeError(f"TRL trained on {trainer._total_train_tokens} tokens, which are not the planned ones.")
