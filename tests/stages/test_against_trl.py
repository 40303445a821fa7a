"""Losses that TRL has too, through its own trainers' code."""

import types

import datasets
import numpy as np
import pytest
import torch
import trl
from torch.nn.utils.rnn import pad_sequence
from trl.experimental.cpo import CPOTrainer
from trl.experimental.orpo import ORPOTrainer

from jaxrlhf import config
from jaxrlhf.data.order import Epochs
from jaxrlhf.objectives.advantages import gdpo
from tests.harness import OPTIMIZER, distance, offline_config, online_config, start
from tests.stages.following import TOLERANCE, check_options, run_plain, worst_distance
from tests.stages.helpers import LAYOUTS, ROWS, check_two_steps, on_all_rows, reply_logprobs
from tests.stages.plain_torch import PlainOnline, Trained, policy_of
from tests.tiny import load_torch, make_tokenizer

pytestmark = pytest.mark.usefixtures("few_devices")
QUIET = {"use_cpu": True, "bf16": False, "report_to": [], "gradient_checkpointing": False}


def grpo_trainer(path, folder, rewards, **options):
    arguments = trl.GRPOConfig(str(folder), per_device_train_batch_size=6, num_generations=3, **QUIET, **options)
    rows = datasets.Dataset.from_list([{"prompt": "cat"}] * 2)
    return trl.GRPOTrainer(path, rewards, arguments, rows, processing_class=make_tokenizer())


def following_trl(folder, options):
    """The plain version, with TRL's loss of the same log-probabilities and advantages in place of its own."""

    class WithTRL(PlainOnline):
        def actor_loss(self, rows):
            lines, *columns = zip(*rows, strict=True)
            logprobs, entropy, old, reference, advantages = (pad_sequence(c, batch_first=True) for c in columns)
            sampler = pad_sequence([torch.tensor(line["logprobs"]) for line in lines], batch_first=True)
            mask = pad_sequence([torch.tensor(line["completion_mask"]) for line in lines], batch_first=True)
            self.trl._get_per_token_logps_and_entropies = lambda *_, **__: (logprobs, entropy, None)
            inputs = dict.fromkeys(["prompt_ids", "prompt_mask", "completion_ids", "completion_mask"], mask)
            inputs |= {"old_per_token_logps": old, "ref_per_token_logps": reference, "advantages": advantages[:, 0]}
            return self.trl._compute_loss(
                None, inputs | {"sampling_per_token_logps": sampler, "num_items_in_batch": mask.sum()}
            )

        def __init__(self, settings):
            super().__init__(settings)
            self.trl = grpo_trainer(settings.actor.path, folder, lambda **_: None, beta=settings.kl.coef, **options)
            self.trl.model.eval()
            self.trl.use_vllm = "vllm_importance_sampling_mode" in options

    return WithTRL


MASKED = {"vllm_importance_sampling_mode": "token_mask", "vllm_importance_sampling_clip_min": 0.29}


@pytest.mark.parametrize(
    ("needed", "ours", "theirs"),
    [
        (
            {"kl": config.KL(0.5)},
            {"policy_loss": "cispo", "clip_high": 0.05, "kl.unbiased": True},
            {"loss_type": "cispo", "epsilon_high": 1.05, "use_bias_correction_kl": True},
        ),
        (
            {"loss_average": "sequence", "rollout": {"top_k": 30}, "truncation_correction": False},
            {"policy_loss": "sapo", "sapo_tau_positive": 4, "sapo_tau_negative": 7}
            | {"importance_mask": "token", "importance_floor": 0.29},
            {"loss_type": "sapo", "sapo_temperature_pos": 4, "sapo_temperature_neg": 7, **MASKED}
            | {"use_bias_correction_kl": False},
        ),
    ],
    ids=["cispo", "sapo"],
)
def test_policy_losses(zoo, tmp_path, needed, ours, theirs):
    base = online_config(config.GRPO, zoo, tmp_path, steps=1, update_epochs=3, reference=zoo(seed=2), **needed)
    settings, gradients, steps = check_options(base, ours)
    plain = run_plain(settings, steps, following_trl(tmp_path, theirs))
    assert worst_distance(gradients, plain) < TOLERANCE
    metrics = steps[0][0].metrics
    assert metrics["actor/loss"] == pytest.approx(np.mean(plain.actor.losses), abs=1e-4)
    assert metrics["actor/clip_fraction"] == 0 and 0 < metrics.get("sampler/masked", 0.5) < 1


def test_rewards_normalised_apart(zoo, tmp_path):
    by_name = {"a": np.array([[0, 1, 1], [1, 1, 1.0]]), "b": np.array([[30, 10, np.nan], [5, 7, 90]])}
    functions = [lambda values=values, **_: values.ravel().tolist() for values in by_name.values()]
    options = {"multi_objective_aggregation": "normalize_then_sum", "reward_weights": [2, 0.5]}
    trainer = grpo_trainer(zoo(), tmp_path, functions, max_completion_length=2, **options)
    trainer.model.train()
    expected = trainer._generate_and_score_completions([{"prompt": "cat"} for _ in range(6)])["advantages"]
    found = gdpo(2 * by_name["a"] + np.nan_to_num(by_name["b"]) / 2, by_name, {"a": 2, "b": 0.5})
    np.testing.assert_allclose(found.ravel(), expected, atol=1e-5)


@pytest.mark.parametrize(("layout", "kind"), [(LAYOUTS[0], "simpo"), (LAYOUTS[1], "orpo")])
def test_preference_losses_without_a_reference(zoo, tmp_path, layout, kind):
    options = {"beta": 1.5, "simpo_gamma": 0.8, "loss_type": "simpo", "alpha": 0.0, "label_smoothing": 0.0}
    theirs = types.SimpleNamespace(**options, accelerator=types.SimpleNamespace(device="cpu"))

    def loss(model):
        chosen, rejected = (
            torch.stack([reply_logprobs(model, row, side).mean() for row in ROWS]) for side in ("chosen", "rejected")
        )
        if kind == "simpo":
            plain = torch.log1p(torch.exp(0.8 - 1.5 * (chosen - rejected))).mean()
            found = CPOTrainer.cpo_loss(theirs, chosen, rejected)[0].mean()
        else:
            odds = [side.exp() / (1 - side.exp()) for side in (chosen, rejected)]
            plain = (1.5 * torch.log1p(odds[1] / odds[0]) - chosen).mean()
            found = (-chosen - ORPOTrainer.odds_ratio_loss(theirs, chosen, rejected)[0]).mean()
        assert found.item() == pytest.approx(plain.item(), rel=1e-5)
        return found

    settings = on_all_rows(config.DPO, zoo, tmp_path, beta=1.5, loss=kind, simpo_margin=0.8, **layout)
    assert not check_two_steps(settings, load_torch(zoo()), loss).frozen_models


def test_kto(zoo, tmp_path):
    rows = [{"prompt": r["prompt"], "completion": r["chosen"], "label": i % 3 == 0} for i, r in enumerate(ROWS)]
    options = {"beta": 0.3, "desirable_weight": 2.0, "undesirable_weight": 0.7}
    settings = offline_config(
        config.KTO,
        zoo,
        tmp_path,
        rows=rows,
        batch_size=6,
        model=config.Model(zoo(seed=2)),
        reference=zoo(),
        **options,
        **LAYOUTS[1],
    )
    stage, gradients = start(settings)
    metrics = stage.step(1).metrics
    examples = Epochs(stage.data.train, batch_size=6, seed=0).batch(0)
    prompts = [example.ids[: example.loss_mask.argmax()].tolist() for example in examples]
    replies = [example.ids[example.loss_mask].tolist() for example in examples]
    others, labels = replies[3:] + replies[:3], torch.tensor([example.desirable for example in examples])
    assert labels.sum() == 2
    plain, reference = Trained(load_torch(zoo(seed=2)), OPTIMIZER), load_torch(zoo()).requires_grad_(False)

    def log_ratios(completions):
        pairs = zip(prompts, completions, strict=True)
        return torch.stack([(policy_of(plain.model, *p)[0] - policy_of(reference, *p)[0]).sum() for p in pairs])

    point, ratios = log_ratios(others).mean().detach(), log_ratios(replies)
    assert metrics["reference_point"] == pytest.approx(point.item(), abs=1e-4) and point > 0.1
    values = torch.where(labels, 2 * torch.sigmoid(0.3 * (ratios - point)), 0.7 * torch.sigmoid(0.3 * (point - ratios)))
    plain.update((torch.where(labels, 2, 0.7) - values).mean())
    assert metrics["loss"] == pytest.approx(plain.losses[0], rel=1e-4)
    assert distance(gradients["actor"][0], plain.gradients[0]) < 1e-4

    arguments = trl.KTOConfig(str(tmp_path), per_device_train_batch_size=6, **options, **QUIET)
    given = {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": make_tokenizer()}
    theirs = trl.KTOTrainer(load_torch(zoo(seed=2)), reference, args=arguments, **given)
    batch = {"label": labels}
    for prefix, completions in (("", replies), ("KL_", others)):
        ids = [torch.tensor(prompt + completion) for prompt, completion in zip(prompts, completions, strict=True)]
        masks = [(torch.arange(len(row)) >= len(prompt)).long() for row, prompt in zip(ids, prompts, strict=True)]
        columns = {"input_ids": ids, "attention_mask": list(map(torch.ones_like, ids)), "completion_mask": masks}
        batch |= {prefix + name: pad_sequence(column, batch_first=True) for name, column in columns.items()}
    (followed := Trained(theirs.model, OPTIMIZER)).update(theirs._compute_loss(theirs.model, batch, False))
    assert metrics["loss"] == pytest.approx(followed.losses[0], rel=1e-4)
    assert distance(gradients["actor"][0], followed.gradients[0]) < 1e-4
