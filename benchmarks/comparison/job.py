"""One tool's run of one workload. TRL's process imports this, so it must not import JAX."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

OURS = "jaxrlhf"


@dataclass(frozen=True, kw_only=True)
class Job:
    workload: str
    kind: Literal["ppo", "grpo", "sft", "reward"]
    model: str
    source: dict[str, str]  # The arguments of a config.Source.
    batch_size: int  # Prompts or examples in a step.
    max_tokens: int  # In a prompt, or in an example.
    new_tokens: int = 0
    group_size: int = 1
    temperature: float = 1.0
    kl: float = 0.04
    rate: float = 1e-6
    critic_rate: float = 1e-6
    reward_model: str | None = None  # None: `length_reward`.
    reward_label: str | None = None
    target: float | None = None  # Train until the reward reaches this, then save the model.
    dtype: Literal["float32", "bfloat16"] = "float32"
    stop_ids: list[int] | None = None
    warmup: int = 1
    steps: int = 3  # With the warm-up.

    microbatch: int = 4  # TRL's: sequences or pairs in a pass.
    continuous_batching: bool = False  # In TRL's GRPO.
    microbatch_tokens: int | None = None  # Ours.
    attention: str = "auto"

    # Filled in before the job starts.
    tool: str = OURS
    folder: str = ""
    on_gpu: bool = False
    batches: list[list[dict[str, list[int]]]] = field(default_factory=list)  # Each step's examples, as token ids.
    sizes: dict[str, int] = field(default_factory=dict)  # The fields of `flops.Sizes`.

    def save(self, file: Path) -> None:
        file.write_text(json.dumps(dataclasses.asdict(self)))

    @classmethod
    def load(cls, file: Path) -> "Job":
        return cls(**json.loads(file.read_text()))

    def prompts(self) -> list[list[list[int]]]:
        return [[example["input_ids"] for example in batch] for batch in self.batches]

    def spare_id(self, vocabulary: int) -> int:
        """A pad id for tools that mask by it, and so need one that no prompt holds. High ids are the rarest."""
        used = {token for batch in self.prompts() for prompt in batch for token in prompt} | set(self.stop_ids or ())
        return next(token for token in reversed(range(vocabulary)) if token not in used)


def length_reward(completions: list[Any], **_: Any) -> list[float]:
    """Costs nothing, and differs within a group. Text rows give strings, and chat rows give messages."""
    return [len(reply if isinstance(reply, str) else reply[-1]["content"]) / 100 for reply in completions]
