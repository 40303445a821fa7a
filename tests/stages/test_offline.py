"""SFT, reward training and DPO against plain PyTorch, and reward models that learn."""

import random

import numpy as np
import pytest
import torch
import transformers
from torch.nn.functional import logsigmoid

import jaxrlhf
from jaxrlhf import config
from jaxrlhf.rewards.classifier import ClassifierScorer
from jaxrlhf.runtime.context import Context
from tests.harness import OPTIMIZER, offline_config, online_config, start
from tests.marks import EXHAUSTIVE
from tests.stages.helpers import LAYOUTS, ROWS, check_two_steps, conversation, on_all_rows, reply_logprobs
from tests.stages.plain_torch import scores_of
from tests.tiny import END, VOCAB, WORDS, load_torch, make_tokenizer, read_jsonl

pytestmark = pytest.mark.usefixtures("few_devices")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_sft(zoo, tmp_path, layout):
    def loss(model):
        return -torch.cat([reply_logprobs(model, row, "chosen") for row in ROWS]).mean()

    check_two_steps(on_all_rows(config.SFT, zoo, tmp_path, **layout), load_torch(zoo()), loss)


@pytest.mark.parametrize(
    ("layout", "options"),
    [(LAYOUTS[0], {"loss": "log_sig"}), (LAYOUTS[1], {"loss": "log_exp", "margin_column": "gap", "center_coef": 0.2})],
)
def test_reward_training(zoo, tmp_path, layout, options):
    def loss(model):
        ids = [
            [make_tokenizer().apply_chat_template(conversation(row, side))["input_ids"] for row in ROWS]
            for side in ("chosen", "rejected")
        ]
        chosen, rejected = (torch.stack([scores_of(model, one)[-1] for one in side]) for side in ids)
        margin = torch.tensor([row["gap"] for row in ROWS]) if "margin_column" in options else 0
        return (
            torch.log1p(torch.exp(rejected + margin - chosen))
            + options.get("center_coef", 0) * (chosen + rejected) ** 2
        ).mean()

    model = config.Model(zoo(head="score"), optimizer=OPTIMIZER)
    settings = on_all_rows(config.RewardTraining, zoo, tmp_path, model=model, **layout, **options)
    check_two_steps(settings, load_torch(model.path, "score"), loss)


@pytest.mark.parametrize(
    ("layout", "kind", "seed"), [(LAYOUTS[0], "dpo", 0), (LAYOUTS[1], "dpo", 2), (LAYOUTS[0], "ipo", 2)]
)
def test_dpo_and_ipo(zoo, tmp_path, layout, kind, seed):
    reference = load_torch(zoo(seed=seed)).requires_grad_(False)

    def loss(model):
        def log_ratio(row, side):
            each = reply_logprobs(model, row, side) - reply_logprobs(reference, row, side)
            return each.sum() if kind == "dpo" else each.mean()

        gaps = torch.stack([log_ratio(row, "chosen") - log_ratio(row, "rejected") for row in ROWS])
        return (-logsigmoid(0.3 * gaps) if kind == "dpo" else (gaps - 1 / 0.6) ** 2).mean()

    given = config.Model(zoo(seed=seed)) if seed else None
    check_two_steps(
        on_all_rows(config.DPO, zoo, tmp_path, beta=0.3, loss=kind, reference=given, **layout), load_torch(zoo()), loss
    )


def planted_pairs(count):
    """Both sides have the same words but one, "good" against "bad", and each gets filler of a random length."""
    rng, neutral = random.Random(0), [word for word in WORDS if word not in ("good", "bad")]

    def reply(word):
        return " ".join([*rng.choices(neutral, k=rng.randint(1, 4)), word, *rng.choices(neutral, k=rng.randint(0, 3))])

    return [
        {"prompt": " ".join(rng.choices(neutral, k=4)), "chosen": reply("good"), "rejected": reply("bad")}
        for _ in range(count)
    ]


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"lora": config.LoRA(8)}, marks=EXHAUSTIVE),
        pytest.param({"lora": config.LoRA(8), "quantize": "nf4"}, marks=EXHAUSTIVE),
    ],
)
@pytest.mark.slow
def test_a_reward_model_learns_a_planted_preference_and_keeps_it_in_its_export(zoo, tmp_path, options):
    rows, tokenizer = planted_pairs(1000), make_tokenizer()
    gaps = [len(tokenizer.encode(row["chosen"])) - len(tokenizer.encode(row["rejected"])) for row in rows]
    assert abs(np.sign(gaps).mean()) < 0.1
    model = config.Model(zoo(), optimizer=config.Optimizer(3e-3), **options)
    settings = offline_config(
        config.RewardTraining, zoo, tmp_path, rows=rows, model=model, batch_size=16, epochs=2, eval_fraction=0.2
    )
    export = jaxrlhf.run(settings)
    lines = read_jsonl(tmp_path / "run/metrics.jsonl")
    print(f"Held-out accuracy: {lines[-1]['eval/accuracy']:.3f} of {lines[-1]['eval/count']}")
    assert lines[0]["initial/accuracy"] == 0.5 and lines[-1]["eval/accuracy"] >= 0.95
    assert sum(line["perf/compilations"] for line in lines[1:]) == 0
    scorer = ClassifierScorer("test", config.RewardModel(export), Context.on_devices(), 64)
    scorer.model.load()
    chosen, rejected = (
        scorer.score_items([conversation(row, side) for row in rows[:100]]) for side in ("chosen", "rejected")
    )
    assert (chosen > rejected).mean() >= 0.95


@pytest.mark.parametrize(
    ("name", "pad", "pad_id"),
    [("llama", "[PAD]", None), pytest.param("gpt2", None, None, marks=EXHAUSTIVE), ("llama", "<|end|>", END)],
)
@pytest.mark.slow
def test_a_reward_model_on_transcripts_scores_the_same_in_padded_batches_and_starts_a_critic(
    zoo, tmp_path, name, pad, pad_id
):
    """The tokenizer has no template, and a pad token that is past the embedding, missing, or the end token."""
    base = zoo(name, tokenizer={"pad": pad, "template": None}, pad_token_id=pad_id)
    rows = [
        {side: f"\n\nHuman: {row['prompt']}\n\nAssistant: {row[side]}" for side in ("chosen", "rejected")}
        for row in ROWS
    ]
    settings = offline_config(
        config.RewardTraining,
        zoo,
        tmp_path,
        rows=rows,
        model=config.Model(base, optimizer=OPTIMIZER),
        batch_size=6,
        steps=2,
    )
    stage, _ = start(settings)
    stage.step(1), stage.step(2)
    pairs, inputs, _ = stage._prepare(list(stage.data.train[0]))
    trained = stage._measure(stage.model.weights, pairs.packed(), **inputs)["chosen"][::2]

    export = jaxrlhf.run(settings)
    theirs, tokenizer = load_torch(export, "score"), transformers.AutoTokenizer.from_pretrained(export)
    assert theirs.config.vocab_size == VOCAB and theirs.config.pad_token_id == tokenizer.pad_token_id < VOCAB
    batch = tokenizer.apply_chat_template(
        [conversation(row, "chosen") for row in ROWS], padding=True, return_tensors="pt"
    )
    assert not batch["attention_mask"].all() and np.ptp(trained) > 0.01
    np.testing.assert_allclose(theirs(**batch).logits[:, 0].detach(), trained, atol=1e-4)

    (tmp_path / "ppo").mkdir()
    models = {"actor": config.Model(base), "critic": config.Critic(export), "rewards": [config.RewardModel(export)]}
    ppo, _ = start(online_config(config.PPO, zoo, tmp_path / "ppo", **models))
    np.testing.assert_array_equal(ppo.critic.model.weights["head.score.weight"], theirs.score.weight.detach())
    assert np.isfinite(ppo.step(1).metrics["critic/loss"])
