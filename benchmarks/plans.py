"""Plans configs/ppo_llama2_7b.py for models of other sizes, all four of one size, from their published dimensions.

python benchmarks/plans.py 7B v5e-64 [--config.mesh.tensor=4 ...]
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

FIELDS = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
SIZES = {
    "1B": (2048, 8192, 16, 32, 8, 128256),  # Llama 3.2
    "1.8B": (2048, 8192, 24, 16, 8, 92544),  # InternLM2
    "7B": (4096, 11008, 32, 32, 32, 32000),  # Llama 2
    "8B": (4096, 14336, 32, 32, 8, 128256),  # Llama 3
    "70B": (8192, 28672, 80, 64, 8, 128256),  # Llama 3
}


def main(size: str, topology: str, *overrides: str) -> int:
    settings = dict(zip(FIELDS.split(), SIZES[size], strict=True))
    settings |= {"model_type": "llama", "max_position_embeddings": 4096, "tie_word_embeddings": size == "1B"}
    settings |= {"model_type": "internlm2", "bias": False} if size == "1.8B" else {}
    with tempfile.TemporaryDirectory() as scratch:
        actor, reward = Path(scratch, "actor"), Path(scratch, "reward")
        for folder in (actor, reward):
            folder.mkdir()
            (folder / "config.json").write_text(json.dumps(settings))
        paths = [f"--config.actor.path={actor}", f"--config.critic.path={reward}", f"--config.rewards[0].path={reward}"]
        name = "ppo_internlm2" if size == "1.8B" else "ppo_llama2_7b"
        line = [sys.executable, "-m", "jaxrlhf.plan", "--config", name, "--topology", topology, *paths, *overrides]
        return subprocess.run(line).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
