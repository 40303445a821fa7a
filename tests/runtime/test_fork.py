"""`--fork`: a new run from another's whole state."""

from dataclasses import replace

import pytest

import jaxrlhf
from jaxrlhf import UserError, config
from jaxrlhf.storage.run_folder import RunFolder
from tests.commands import run_here
from tests.harness import assert_same_run, files_of, online_config, write_config
from tests.tiny import read_jsonl

pytestmark = pytest.mark.usefixtures("few_devices")


@pytest.mark.slow
def test_a_fork_repeats_its_origin_and_a_changed_one_has_the_same_luck(zoo, tmp_path):
    state = {"kl": config.KL(0.1, target=0.01, horizon=20), "normalize_rewards": True, "eval_fraction": 0.2}
    settings = online_config(config.PPO, zoo, tmp_path, steps=4, checkpoint=config.Checkpoint(2), eval_every=1, **state)
    jaxrlhf.run(settings)
    origin, before = tmp_path / "run", files_of(tmp_path / "run")

    same = replace(settings, run_dir=tmp_path / "same")
    assert run_here("train", "--config", write_config(tmp_path / "c.py", same), "--fork", f"{origin}:2") == 0
    assert_same_run(origin, tmp_path / "same")
    assert files_of(origin / "evaluations") == files_of(tmp_path / "same/evaluations")

    def interrupt(step):
        raise KeyError(step)

    other = replace(settings, run_dir=tmp_path / "other", unfinished_penalty=3, kl=config.KL(0.01))
    with pytest.raises(KeyError, match="3"):
        jaxrlhf.run(other, fork=f"{origin}:2", callbacks=[interrupt])
    jaxrlhf.run(other, fork=f"{origin}:2")  # The same call resumes.
    ours, theirs = (read_jsonl(run / "rollouts/step_000003.jsonl") for run in (tmp_path / "other", origin))
    assert [line["logprobs"] for line in ours] == [line["logprobs"] for line in theirs]
    assert [line["advantage"] for line in ours] != [line["advantage"] for line in theirs]
    coefficients = [line["kl/coef"] for line in jaxrlhf.read_metrics(other.run_dir)]
    assert coefficients[0] == 0.1 != coefficients[1] and coefficients[2:] == [0.01, 0.01]
    changes = RunFolder(other.run_dir).require_record()["changes"]
    told = [f"forked from {origin}", "unfinished_penalty was 0.0 and is 3.0", "kl.coef was 0.1 and is 0.01"]
    assert all({"step": 2, "change": change} in changes for change in told)

    new = replace(settings, run_dir=tmp_path / "new")
    for stage, fork, message in (
        (new, f"{origin}:3", "no checkpoint of step 3. It has: 2, 4"),
        (new, origin, "begins after step 4, and this config has 4"),
        (new, f"{origin}:best", "kept no best step"),
        (new, tmp_path / "nothing", "is not a run folder"),
        (replace(new, critic=config.Critic(head="mlp")), f"{origin}:2", "does not fit this config"),
        (settings, f"{origin}:2", "a folder of its own"),
        (settings, other.run_dir, "not this fork"),
    ):
        with pytest.raises(UserError, match=message):
            jaxrlhf.run(stage, fork=fork)
    assert files_of(origin) == before and not files_of(tmp_path / "new")
