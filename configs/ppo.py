"""The quick start: distilgpt2 learns to continue review openings positively, judged by a sentiment classifier.

It needs no accelerator, token or data set.
"""

from jaxrlhf import config


def get_config() -> config.PPO:
    return config.PPO(
        run_dir="runs/ppo",  # Running again resumes from here.
        steps=16,
        seed=0,
        # The model to improve: a Hub name or a folder. A frozen copy of it is the reference.
        actor=config.Model("distilbert/distilgpt2", optimizer=config.Optimizer(learning_rate=3e-5)),
        # Without a path, the critic starts from the actor.
        critic=config.Critic(optimizer=config.Optimizer(learning_rate=5e-5)),
        # JSON Lines with `text`, `prompt` or `messages`, in the working folder or beside this file.
        data=[config.Source("data/review_openings.jsonl")],
        # The probability that prompt and completion are positive. config.RewardFunction takes your own function.
        rewards=[config.RewardModel("distilbert/distilbert-base-uncased-finetuned-sst-2-english", label="POSITIVE")],
        # The share of prompts that is only evaluated on, before and after training.
        eval_fraction=0.125,
        # A completion ends with its sentence.
        rollout=config.Rollout(
            prompts_per_step=32, max_prompt_tokens=32, max_new_tokens=16, temperature=0.7, stop=[".", "!", "?"]
        ),
        # Higher keeps the model closer to where it started.
        kl=config.KL(coef=0.05),
        microbatch_tokens=1024,  # Changes speed and memory only. A step's samples fit in one pass.
    )
