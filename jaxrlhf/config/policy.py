"""The arguments of `jaxrlhf.Policy`, as they are checked and recorded."""

from dataclasses import KW_ONLY, dataclass

from jaxrlhf.config.checks import Checked, Count, Positive, Seed
from jaxrlhf.config.engines import VLLM, JaxSampler
from jaxrlhf.config.parts import Mesh, Model
from jaxrlhf.config.rollout import Rollout
from jaxrlhf.errors import UserError


@dataclass(frozen=True)
class Policy(Checked):
    run_dir: str
    _: KW_ONLY
    model: Model
    max_tokens: Count | None
    temperature: Positive
    seed: Seed
    mesh: Mesh
    engine: JaxSampler | VLLM
    microbatch_tokens: Count | None
    keep: Count

    @property
    def rollout(self) -> Rollout:
        """What all calls of `sample` share."""
        return Rollout(temperature=self.temperature, engine=self.engine)

    def _check(self) -> None:
        if not self.run_dir:
            raise UserError("Policy.run_dir must name a folder.")
        if self.max_tokens == 1:
            raise UserError("Policy.max_tokens must be at least 2, for a prompt and a completion.")
        if self.rollout.max_staleness:
            raise UserError("Policy.sample always has the latest weights. Leave out VLLM.max_staleness.")
