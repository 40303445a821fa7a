import jax
import optax
import pytest

from jaxrlhf import config
from tests.harness import (
    OPTIMIZER,
    distance,
    odd_share,
    offline_config,
    pair_rows,
    start,
)
from tests.stages.plain_torch import Trained, policy_of
from tests.tiny import (
    END,
    make_tokenizer,
    write_jsonl,
)

ROWS = pair_rows(6)
LAYOUTS = [{"microbatch_tokens": 768}, {"microbatch_tokens": 8, "mesh": config.Mesh(fsdp=2, tensor=2)}]

IDS = list(range(5, 45))


def conversation(row, side):
    return [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row[side]}]


def reply_logprobs(model, row, side):
    tokenizer = make_tokenizer()
    prompt = tokenizer.apply_chat_template(conversation(row, side)[:1], add_generation_prompt=True)["input_ids"]
    return policy_of(model, prompt, [*tokenizer.encode(row[side], add_special_tokens=False), END])[0]


def check_two_steps(settings, theirs, loss_of):
    """Each step takes all the rows, so that their order does not matter."""
    stage, gradients = start(settings)
    plain = Trained(theirs, OPTIMIZER)
    for step in (1, 2):
        assert stage.evaluate(0).metrics["loss"] == pytest.approx(loss_of(theirs).item(), rel=1e-4)
        plain.update(loss_of(theirs))
        assert stage.step(step).metrics["loss"] == pytest.approx(plain.losses[-1], rel=1e-4)
        assert distance(gradients["actor"][-1], plain.gradients[-1]) < 1e-4
    return stage


def on_all_rows(kind, zoo, folder, **settings):
    held_out = [config.Source(write_jsonl(folder / "held_out.jsonl", ROWS))]
    return offline_config(kind, zoo, folder, rows=ROWS, batch_size=6, steps=2, eval_data=held_out, **settings)


def some_unscored(completion_ids):
    return [None if index == 1 else score for index, score in enumerate(odd_share(completion_ids))]


def odd_state(schedule):
    """Its state has a random key, a boolean, a copy of the weights, and arrays of other shapes than theirs."""
    noise = optax.add_noise(1e-6, 0.5, key=jax.random.key(0))
    factored = optax.scale_by_factored_rms(min_dim_size_to_factor=8)
    chain = optax.chain(noise, factored, optax.scale_by_learning_rate(schedule))
    return optax.apply_if_finite(optax.contrib.schedule_free(chain, schedule), 1)
