"""What is measured, and which tools run it."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path

from benchmarks.speed import agent_task, models
from benchmarks.speed.job import OURS, Job
from benchmarks.speed.models import Shape
from jaxrlhf.config.loading import load_config

ROOT = Path(__file__).resolve().parents[2]
SMALL, TOKENIZER = Shape(576, 1536, 30, 9, 3, 50_257), "distilbert/distilgpt2"  # The layers are SmolLM2-135M's.
_GRANITE_EXPERTS = {"num_local_experts": 32, "num_experts_per_tok": 8, "attention_multiplier": 1 / 64}
# A third of the layers of granite-3.1-1b-a400m and of Qwen3.5-0.8B, so that full training fits in 16 GB.
SHAPES = {
    "experts": Shape(1024, 512, 8, 16, 8, 50_257, "granitemoe", _GRANITE_EXPERTS),
    "hybrid": Shape(1024, 3584, 8, 8, 2, 50_257, "qwen3_5_text", {"linear_num_value_heads": 16}),
}
HH = {"path": "Anthropic/hh-rlhf", "data_dir": "harmless-base", "split": "test"}
OPENINGS = {"path": str(ROOT / "configs/data/review_openings.jsonl")}
TINY = Shape(32, 64, 1, 2, 1, 256)
GPU_SHAPES = {"gpu_0.5b": Shape(896, 4864, 24, 14, 2), "gpu_1.5b": Shape(1536, 8960, 28, 12, 2)}
_MOST_QUICKSTART_STEPS = 40

# Each workload's tools, and for each the module in `runners` that runs it.
CPU_WORKLOADS = {
    "ppo": {OURS: "ours", "trl": "trl_ppo"},
    "ppo_function": {OURS: "ours", "tunix": "tunix_rl"},
    "grpo": {OURS: "ours", "trl": "trl_grpo", "tunix": "tunix_rl"},
    "long_tail": {OURS: "ours", "trl": "trl_grpo"},
    "experts": {OURS: "ours", "trl": "trl_grpo"},
    "hybrid": {OURS: "ours", "trl": "trl_grpo"},
    "agent": {OURS: "ours", "trl": "trl_grpo"},
    "quickstart": {OURS: "ours", "trl": "trl_ppo"},
    "sft": {OURS: "ours", "trl": "trl_offline"},
    "reward": {OURS: "ours", "trl": "trl_offline"},
    "scaling_1x": {OURS: "ours"},
    "scaling_10x": {OURS: "ours"},
    "length_1200": {OURS: "ours"},
    "length_12000": {OURS: "ours"},
    "sharing_grpo": {OURS: "sharing"},
    "sharing_pairs": {OURS: "sharing"},
    "sharing_slots": {OURS: "ours"},
}
GPU_WORKLOADS = {"gpu_check": {OURS: "gpu_check"}} | {name: {OURS: "ours", "trl": "trl_ppo"} for name in GPU_SHAPES}


@dataclass(frozen=True)
class Workloads:
    """Makes jobs, and keeps the models that they need in `folder`."""

    folder: Path
    source: dict[str, str]
    model: str | None = None  # In place of every language model on a CPU.
    tiny: bool = False

    def job(self, name: str) -> Job:
        self.folder.mkdir(parents=True, exist_ok=True)
        if name in GPU_WORKLOADS:
            return self._on_gpu_shapes(name)
        if name == "sharing_slots":
            return self._geometric_lengths(name)
        if name == "agent":
            (file := self.folder / "questions.jsonl").write_text(
                "".join(json.dumps({"prompt": question}) + "\n" for question in agent_task.QUESTIONS)
            )
            model, sizes = models.downloaded(self.model or agent_task.MODEL), {"batch_size": 2, "group_size": 8}
            source = {"path": str(file)}
            return Job(
                workload=name, kind="grpo", model=model, source=source, max_tokens=256, new_tokens=64, steps=2, **sizes
            )
        if name.startswith("length"):
            length, model = int(name.split("_")[1]), models.random_model(TINY, self.folder)
            source = {"path": models.random_prompts(TINY, length, self.folder)}
            return Job(workload=name, kind="sft", model=model, source=source, batch_size=4, max_tokens=length + 1)
        if name == "quickstart" or name.startswith("scaling"):
            return self._on_openings(name)
        return self._on_conversations(name)

    def _on_conversations(self, name: str) -> Job:
        if self.model:
            model = models.downloaded(self.model)
        else:
            model = models.with_tokenizer(
                models.random_model(SHAPES.get(name, SMALL), self.folder), TOKENIZER, self.folder
            )
        if name == "long_tail":  # Lengths are geometric, with a mean of 128.
            vocabulary = json.loads(Path(model, "config.json").read_text())["vocab_size"]
            stop_ids = list(range(0, vocabulary, 128))
            model = models.with_stop_ids(model, stop_ids, self.folder)
        common = {"workload": name, "model": model, "source": self.source}
        online = common | {"max_tokens": 128, "new_tokens": 48}
        match name:
            case "ppo":
                return Job(**online, kind="ppo", batch_size=16, reward_model=models.reward_model(model, self.folder))
            case "ppo_function":
                return Job(**online, kind="ppo", batch_size=16)
            case "grpo" | "sharing_grpo":
                return Job(**online, kind="grpo", batch_size=4, group_size=8, microbatch=4)
            case "experts" | "hybrid":
                return Job(**online, kind="grpo", batch_size=4, group_size=8, steps=2)
            case "long_tail":
                return Job(**online | {"new_tokens": 512}, kind="grpo", batch_size=4, group_size=8, steps=2)
            case "sft":
                return Job(**common, kind="sft", batch_size=8, max_tokens=512, steps=4, microbatch=1)
            case "reward":
                return Job(**common, kind="reward", batch_size=4, max_tokens=512, steps=4, microbatch=1)
            case "sharing_pairs":
                return Job(**common, kind="reward", batch_size=32, max_tokens=512)
        raise ValueError(f"There is no workload {name}.")

    def _on_openings(self, name: str) -> Job:
        """The shipped quick start without its stop strings, which TRL's PPO lacks, and with a lighter KL penalty."""
        shipped = load_config(str(ROOT / "configs/ppo.py"))
        rollout, [classifier] = shipped.rollout, shipped.rewards
        job = Job(
            workload=name,
            kind="ppo",
            model=models.downloaded(self.model or shipped.actor.path),
            source=OPENINGS,
            batch_size=rollout.prompts_per_step,
            max_tokens=rollout.max_prompt_tokens,
            new_tokens=rollout.max_new_tokens,
            temperature=rollout.temperature,
            kl=0.01,
            rate=shipped.actor.optimizer.learning_rate,
            critic_rate=shipped.critic.optimizer.learning_rate,
        )
        if name != "quickstart":
            return dataclasses.replace(job, batch_size=8 if name == "scaling_1x" else 80, slots=8, microbatch_tokens=96)
        return dataclasses.replace(
            job,
            reward_model=models.downloaded(classifier.path),
            reward_label=classifier.label,
            target=0.9,
            steps=_MOST_QUICKSTART_STEPS,
            microbatch=job.batch_size,
            microbatch_tokens=shipped.microbatch_tokens,
        )

    def _geometric_lengths(self, name: str) -> Job:
        """One token in sixteen stops a completion, so lengths are geometric."""
        return Job(
            workload=name,
            kind="grpo",
            model=models.random_model(TINY, self.folder),
            source={"path": models.random_prompts(TINY, 8, self.folder)},
            batch_size=50,
            group_size=8,
            max_tokens=8,
            new_tokens=128,
            stop_ids=list(range(TINY.vocabulary // 16)),
            slots=16,
            warmup=0,
            steps=1,
        )

    def _on_gpu_shapes(self, name: str) -> Job:
        if name == "gpu_check":  # The layers are the real ones. Few of them, and few words, keep it short.
            shape, prompts = dataclasses.replace(GPU_SHAPES["gpu_0.5b"], layers=2, vocabulary=4096), 8
        else:
            shape, prompts = GPU_SHAPES[name], 32
        shape, prompts, length = (TINY, 4, 8) if self.tiny else (shape, prompts, 512)
        model = models.random_model(shape, self.folder)
        return Job(
            workload=name,
            kind="ppo",
            model=model,
            source={"path": models.random_prompts(shape, length, self.folder)},
            batch_size=prompts,
            max_tokens=length,
            new_tokens=length,
            reward_model=models.reward_model(model, self.folder),
            dtype="bfloat16",
        )
