"""GRPO on a TextArena game: guess a number from 1 to 20, with hints. Needs `pip install textarena`."""

from typing import Any

from jaxrlhf import Step, config


class GuessTheNumber:
    """One game. Any other of TextArena's games for one player fits the same two methods."""

    def reset(self, seed: int) -> str:
        import textarena

        self._game = textarena.make("GuessTheNumber-v0-raw")
        self._game.reset(num_players=1, seed=seed)
        return self._news()

    def step(self, message: dict[str, Any]) -> Step:
        done, _ = self._game.step(message["content"])
        return Step(None, self._game.close()[0][0], done=True) if done else Step(self._news())

    def _news(self) -> str:
        """What the game has said since the last call, without the player's own moves."""
        player, messages = self._game.get_observation()
        return "\n".join(text for sender, text, *_ in messages if sender != player)


def get_config() -> config.GRPO:
    return config.GRPO(
        run_dir="runs/textarena",
        steps=50,
        actor=config.Model("ibm-granite/granite-4.0-350m", lora=config.LoRA(), optimizer=config.Optimizer(2e-4)),
        data=[{"prompt": "Answer with your move alone."}],  # Each group's game follows from its seed.
        rollout=config.Rollout(
            prompts_per_step=4,
            samples_per_prompt=8,
            max_prompt_tokens=256,
            max_new_tokens=16,
            environment=GuessTheNumber,
            stop=["]"],  # A move is "[7]".
            max_turns=11,
            max_episode_tokens=512,
        ),
        kl=config.KL(0.0),
    )
