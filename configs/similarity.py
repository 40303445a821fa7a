"""Learning from example answers, with no reward model: a chat model learns to answer complaints as the examples do."""

from jaxrlhf import config


def get_config() -> config.GRPO:
    return config.GRPO(
        run_dir="runs/similarity",
        steps=15,
        actor=config.Model("HuggingFaceTB/SmolLM2-135M-Instruct", optimizer=config.Optimizer(learning_rate=2e-5)),
        # Each row has a `prompt`, `good_answers` and `bad_answers`.
        data=[config.Source("data/complaints.jsonl", system_prompt="You work for a shop.")],
        # Half the cosine of the sentence embeddings plus half the overlap of the tokens.
        rewards=[config.SimilarityReward("sentence-transformers/all-MiniLM-L6-v2")],
        rollout=config.Rollout(prompts_per_step=4, samples_per_prompt=6, max_prompt_tokens=64, max_new_tokens=20),
        kl=config.KL(coef=0.02),
    )
