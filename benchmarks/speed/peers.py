"""Installs the peers, away from the project's own environment, and says how to start each one's Python."""

import importlib.metadata
import os
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

TORCH = "torch==2.13.0"
TRL_WITH_PPO, NEWEST_TRL = "trl==1.12.0", "trl"  # The newest releases have no PPO trainer.
TUNIX = "google-tunix"


@dataclass(frozen=True)
class Interpreter:
    python: str = sys.executable
    paths: list[str] = field(default_factory=list)  # Go before its own packages.


class Peers:
    """Installs under `folder`, once. Delete a subfolder to get a newer release."""

    def __init__(self, folder: Path, torch_python: str, tunix_python: str) -> None:
        self._folder, self._torch_python, self._tunix_python = folder, torch_python, tunix_python

    def has_trl_ppo(self) -> bool:
        """Whether TRL's PPO can run without a network."""
        return _trl_ppo_is_here() or (self._folder / "trl-ppo/installed").exists()

    def trl(self, *, ppo: bool) -> Interpreter:
        """Both releases share one PyTorch and one Transformers."""
        if ppo and _trl_ppo_is_here():
            return Interpreter()
        python = self._venv("torch", self._torch_python, TORCH, "transformers", "accelerate", "datasets", "rich")
        name, requirement = ("trl-ppo", TRL_WITH_PPO) if ppo else ("trl-newest", NEWEST_TRL)
        target = str(self._folder / name)
        self._once(name, [python, "-m", "pip", "install", "--no-deps", "--upgrade", "--target", target, requirement])
        return Interpreter(python, [target])

    def tunix(self) -> Interpreter:
        return Interpreter(self._venv("tunix", self._tunix_python, TUNIX))

    def _venv(self, name: str, base: str, *requirements: str) -> str:
        folder = self._folder / name
        python = str(folder / "bin/python")
        self._once(name, [base, "-m", "venv", str(folder)], [python, "-m", "pip", "install", *requirements])
        return python

    def _once(self, name: str, *commands: list[str]) -> None:
        done, log = self._folder / name / "installed", self._folder / f"{name}.log"
        if done.exists():
            return
        print(f"Installing {name}. The log is {log}.", file=sys.stderr, flush=True)
        self._folder.mkdir(parents=True, exist_ok=True)
        # With PYTHONPATH, pip would take the packages there for installed.
        environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
        with log.open("w") as file:
            for command in commands:
                subprocess.run(command, stdout=file, stderr=subprocess.STDOUT, env=environment, check=True)
        done.touch()


def _trl_ppo_is_here() -> bool:
    return any(f"trl=={found.version}" == TRL_WITH_PPO for found in importlib.metadata.distributions(name="trl"))
