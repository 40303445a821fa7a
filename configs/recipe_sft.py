"""Stage 1 of scripts/three_stages.sh: a base model learns to reply, from the better reply of each pair.

The pairs are made here, by a rule. Each has a question about a short note, and two replies from a weak assistant, of
which the more helpful is chosen. As in people's preferences, even the chosen reply is often bad.
"""

import random

from jaxrlhf import config

THINGS = (  # noqa: SIM905
    "lamp kettle map ladder clock basket hammer pillow mirror bucket candle blanket radio brush bottle helmet jacket "
    "camera wallet towel pencil spoon rope whistle flag drum vase box key book coat cup bag hat ball chair knife plate"
).split()
HELD_OUT_THINGS = "violin umbrella compass scarf torch shovel carpet battery notebook glove bell net".split()  # noqa: SIM905
# A statement, the question that it answers, and what it may say.
FACTS = [
    ("The {} is in the {}.", "Where is the {}?", "attic garage cellar kitchen garden office shed car"),
    ("The {} is {}.", "What colour is the {}?", "red blue green yellow black white brown pink"),
    ("The {} came on {}.", "When did the {} come?", "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"),
    ("The {} costs {} dollars.", "How much is the {}?", "two three four five six seven eight nine"),
]
# How often the weak assistant gives each kind of reply. The most helpful kind comes first.
REPLIES = {"right": 0.3, "wrong": 0.5, "vague": 0.1, "refusal": 0.1}


def pair(rng: random.Random, things: list[str]) -> dict[str, str]:
    statement, question, words = rng.choice(FACTS)
    subjects = rng.sample(things, 3)
    values = rng.sample(words.split(), 3)
    note = [statement.format(subject, value) for subject, value in zip(subjects, values, strict=True)]
    rng.shuffle(note)
    replies = {
        "right": statement.format(subjects[0], values[0]),
        "wrong": statement.format(subjects[0], values[1]),
        "vague": "The note will tell you.",
        "refusal": "I am sorry, I cannot help.",
    }
    kinds = set()
    while len(kinds) < 2:
        kinds.update(rng.choices(list(REPLIES), list(REPLIES.values())))
    better, worse = [kind for kind in REPLIES if kind in kinds]
    prompt = f"{' '.join(note)}\n{question.format(subjects[0])}\n"
    return {"prompt": prompt, "chosen": replies[better], "rejected": replies[worse]}


def pairs(count: int, seed: str, things: list[str] = THINGS) -> list[dict[str, str]]:
    rng = random.Random(seed)
    return [pair(rng, things) for _ in range(count)]


def chosen_replies(rows: list[dict[str, str]]) -> list[dict[str, str]]:
    return [{"prompt": row["prompt"], "completion": row["chosen"]} for row in rows]


def get_config() -> config.SFT:
    return config.SFT(
        run_dir="runs/recipe/sft",
        steps=20,
        model=config.Model(
            "HuggingFaceTB/SmolLM2-135M", optimizer=config.Optimizer(1e-4, schedule="cosine", warmup_steps=2)
        ),
        data=[config.Source(chosen_replies(pairs(320, "sft")))],
        eval_data=[config.Source(chosen_replies(pairs(64, "held out", HELD_OUT_THINGS)))],
        batch_size=16,
    )
