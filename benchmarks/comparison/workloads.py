"""What is measured, and which tools run it."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path

from benchmarks import models
from benchmarks.common import ROOT
from benchmarks.comparison import agent_task
from benchmarks.comparison.job import Job
from benchmarks.models import Shape
from jaxrlhf.config.loading import load_config

SMALL = Shape(576, 1536, 30, 9, 3, 50_257)  # The layers are SmolLM2-135M's.
TOKENIZER = "distilbert/distilgpt2"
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

# Each workload on a CPU, and the module in `runners` with which TRL runs it.
TRL_RUNNERS = {
    "ppo": "trl_ppo",
    "grpo": "trl_grpo",
    "experts": "trl_grpo",
    "hybrid": "trl_grpo",
    "long_tail": "trl_grpo",
    "agent": "trl_grpo",
    "sft": "trl_offline",
    "reward": "trl_offline",
    "quickstart": "trl_ppo",
    "length_1200": None,
    "length_12000": None,
}


@dataclass(frozen=True)
class Workloads:
    """Makes jobs, and keeps the models that they need in `folder`."""

    folder: Path
    source: dict[str, str]
    model: str | None = None  # In place of every language model on a CPU.
    tiny: bool = False

    def job(self, name: str) -> Job:
        self.folder.mkdir(parents=True, exist_ok=True)
        if name.startswith("gpu"):
            return self._on_gpu_shapes(name)
        if name == "agent":
            return self._agent()
        if name.startswith("length"):
            length = int(name.removeprefix("length_"))
            model = models.random_model(TINY, self.folder)
            source = {"path": models.random_prompts(TINY, length, self.folder)}
            return Job(workload=name, kind="sft", model=model, source=source, batch_size=4, max_tokens=length + 1)
        if name == "quickstart":
            return self._quick_start()
        return self._on_conversations(name)

    def _agent(self) -> Job:
        file = self.folder / "questions.jsonl"
        file.write_text("".join(json.dumps({"prompt": question}) + "\n" for question in agent_task.QUESTIONS))
        return Job(
            workload="agent",
            kind="grpo",
            model=models.downloaded(self.model or agent_task.MODEL),
            source={"path": str(file)},
            batch_size=2,
            group_size=8,
            max_tokens=256,
            new_tokens=64,
            steps=2,
        )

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
            case "grpo":
                return Job(**online, kind="grpo", batch_size=4, group_size=8, microbatch=4)
            case "experts" | "hybrid":
                return Job(**online, kind="grpo", batch_size=4, group_size=8, steps=2)
            case "long_tail":
                return Job(**online | {"new_tokens": 512}, kind="grpo", batch_size=4, group_size=8, steps=2)
            case "sft":
                return Job(**common, kind="sft", batch_size=8, max_tokens=512, steps=4, microbatch=1)
            case "reward":
                return Job(**common, kind="reward", batch_size=4, max_tokens=512, steps=4, microbatch=1)
        raise ValueError(f"There is no workload {name}.")

    def _quick_start(self) -> Job:
        """The shipped quick start without its stop strings, which TRL's PPO lacks, and with a lighter KL penalty."""
        shipped = load_config(str(ROOT / "configs/ppo.py"))
        rollout = shipped.rollout
        [classifier] = shipped.rewards
        return Job(
            workload="quickstart",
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
            reward_model=models.downloaded(classifier.path),
            reward_label=classifier.label,
            target=0.9,
            steps=_MOST_QUICKSTART_STEPS,
            microbatch=rollout.prompts_per_step,
            microbatch_tokens=shipped.microbatch_tokens,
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
