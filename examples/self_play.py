"""Two-player self-play: one model takes both sides of Nim. A move takes 1 or 2 stones, and the last stone wins.

python examples/self_play.py
"""

import jax
import jax.numpy as jnp
import numpy as np

import jaxrlhf
from jaxrlhf import config

PILES, GAMES = [1, 2, 4, 5], 16  # From these, the player to move can force a win. The games are for each pile.


def move(policy: jaxrlhf.Policy, piles: list[int]) -> list[jaxrlhf.Episode]:
    rows = [{"prompt": f"Take 1 or 2 of {pile}. Number:", "pile": pile} for pile in piles]
    return policy.sample(rows, max_new_tokens=1)


def stones_left(episode: jaxrlhf.Episode) -> int:
    """Below 0 after a move that is not allowed, which loses."""
    taken = episode.completion.strip()
    return episode.columns["pile"] - int(taken) if taken in ("1", "2") else -1


def play(policy: jaxrlhf.Policy) -> list[list[jaxrlhf.Episode]]:
    """Each game's moves. All games that are still open move together."""
    games = [[first] for first in move(policy, [pile for pile in PILES for _ in range(GAMES)])]
    while open_games := [game for game in games if stones_left(game[-1]) > 0]:
        replies = move(policy, [stones_left(game[-1]) for game in open_games])
        for game, reply in zip(open_games, replies, strict=True):
            game.append(reply)
    return games


def outcomes(game: list[jaxrlhf.Episode]) -> list[int]:
    """For each move, 1 if its player has won, and else -1."""
    of_last = 1 if stones_left(game[-1]) == 0 else -1
    return [of_last * (-1) ** later_moves for later_moves in reversed(range(len(game)))]


def exploring_loss(inputs: jaxrlhf.LossInputs) -> jax.Array:
    """With a bonus for entropy, so that both moves keep being tried."""
    return -inputs.advantages * jnp.exp(inputs.logprobs - inputs.old_logprobs) - 0.1 * inputs.entropy


def evaluate(policy: jaxrlhf.Policy) -> dict[str, float]:
    """The share of best moves. They leave a multiple of 3."""
    left = np.array([stones_left(episode) for episode in move(policy, PILES * 50)])
    return {"eval/reward": np.mean((left >= 0) & (left % 3 == 0))}


def train_step(policy: jaxrlhf.Policy) -> dict[str, float]:
    games = play(policy)
    episodes = [episode for game in games for episode in game]
    rewards = np.concatenate([outcomes(game) for game in games])
    piles = np.array([episode.columns["pile"] for episode in episodes])
    baselines = np.array([rewards[piles == pile].mean() for pile in piles])
    metrics = policy.forward_backward(episodes, rewards - baselines, loss=exploring_loss)
    return metrics | policy.optim_step() | {"game/moves": len(episodes) / len(games)}


def main(model: str = "EleutherAI/pythia-14m", run_dir: str = "runs/self_play", steps: int = 60) -> None:
    policy = jaxrlhf.Policy(config.Model(model, optimizer=config.Optimizer(5e-5)), run_dir, max_tokens=128)
    if policy.step == 0:
        policy.log(evaluate(policy))
    while policy.step < steps:
        policy.log(train_step(policy))
        if policy.step % 10 == 0:
            policy.save()
    policy.log(evaluate(policy))
    print(f"The model is in {policy.export()}")


if __name__ == "__main__":
    main()
