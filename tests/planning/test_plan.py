"""The parts of `plan` that need no accelerator's compiler."""

import collections
import importlib.util
import math
import shutil

import jax
import pytest

from jaxrlhf import UserError, config
from jaxrlhf.batching.lengths import Lengths
from jaxrlhf.commands.planning import rehearsal
from jaxrlhf.commands.planning.machines import Machine, parse_topology
from jaxrlhf.commands.planning.memory import Memory, resident_bytes
from jaxrlhf.commands.planning.plans import Plan
from jaxrlhf.commands.planning.remedies import Obstacle, changes_to_try, find_remedy
from jaxrlhf.commands.planning.shares import jax_part, vllm_memory
from jaxrlhf.commands.planning.stand_ins import with_stand_ins
from jaxrlhf.commands.planning.summary import as_text
from jaxrlhf.commands.planning.work import CALL
from jaxrlhf.config.overrides import apply_overrides
from jaxrlhf.engines.jax.decoding import DECODE_LOOP
from jaxrlhf.models.logprobs import CHUNK_LOOP
from jaxrlhf.runtime.context import Context
from jaxrlhf.runtime.platform import PLAIN_GPU
from jaxrlhf.runtime.programs import Program
from jaxrlhf.training.loop import make_trainer
from tests.agents.setups import agent_config
from tests.harness import command, load, offline_config, online_config, pair_rows, start, write_config
from tests.planning.models import plannable
from tests.tiny import write_jsonl


@pytest.mark.parametrize(
    ("name", "topology"),
    [
        ("v5e-8", "v5e:2x4"),
        ("v5litepod-64", "v5e:8x8"),
        ("v6e-32", "v6e:4x8"),
        ("v4-8", "v4:2x2x1"),
        ("v5p-64", "v5:2x4x4"),
    ],
)
def test_slice_names(name, topology):
    assert [machine.tpu_topology for machine in parse_topology(name)] == [topology]


def test_gpus_come_in_any_count_and_a_name_without_one_gives_the_sizes_to_try():
    assert parse_topology("H100-6") == [Machine("h100", 6)]
    assert parse_topology("a100-40gb-24") == [Machine("a100-40gb", 24)]
    assert list(map(str, parse_topology("a100-40gb")[:2])) == ["a100-40gb-1", "a100-40gb-2"]
    assert [machine.chips for machine in parse_topology("v5p")[:3]] == [4, 8, 16]


@pytest.mark.parametrize("name", ["v3-8", "tpu7x-8", "v5e-12", "v4-4", "h100-0", "b200-8", "h100x8"])
def test_an_unknown_machine_is_refused(name):
    with pytest.raises(UserError):
        parse_topology(name)


@pytest.mark.parametrize(
    ("engine", "variable", "cards", "share"),
    [
        (config.JaxSampler(), "", 8, 0.75),
        (config.JaxSampler(), ".9", 8, 0.9),
        (config.VLLM(), "", 8, 0.6),
        (config.VLLM(sleep=True), "", 8, 0.9),
        (config.VLLM(gpus=[6, 7], data_parallel=2), "", 6, 0.75),
        (config.VLLM(urls=["http://127.0.0.1:1"]), "", 8, 0.75),
    ],
)
def test_jax_gets_the_cards_and_the_share_that_a_run_would_leave_it(
    tmp_path, monkeypatch, engine, variable, cards, share
):
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", variable)
    machine = Machine("h100", 8)
    assert jax_part(plannable(tmp_path, 1, 128, engine), machine) == (("h100", cards), int(share * machine.chip.memory))


@pytest.mark.usefixtures("few_devices")
@pytest.mark.parametrize(("scoring", "fits"), [(20, True), (30, False)])
def test_a_server_that_sleeps_gives_two_phases_and_both_must_fit(zoo, tmp_path, scoring, fits):
    settings, machine, gib = plannable(tmp_path, 1, 128, config.VLLM(sleep=True)), Machine("h100", 1), 1 << 30
    phases = {"actor gradient": 60 * gib, "probes": 11 * gib, "reward judge": scoring * gib}
    memory = Memory(jax_part(settings, machine)[1], {"actor weights": 10 * gib}, phases)
    plan = Plan(machine, {"data": 1}, 1024, memory, vllm_memory(settings, machine, load(zoo())[0].network), {}, {}, [])
    card = machine.chip.memory / gib
    assert f"While vLLM generates, JAX needs {scoring}.00 of {0.3 * card:.2f} GiB." in as_text(plan)
    assert f"While vLLM sleeps, JAX needs 60.00 of {0.9 * card:.2f} GiB." in as_text(plan)
    assert plan.fits == fits and ("Lower rollout.engine.memory_share" in plan.advice) != fits


@pytest.mark.skipif(bool(importlib.util.find_spec("jax_plugins")), reason="the GPU compiler is installed")
@pytest.mark.slow
def test_a_missing_compiler_is_named(tmp_path):
    result = command(
        "plan", "--config", write_config(tmp_path / "c.py", plannable(tmp_path, 1, 128)), "--topology=h100"
    )
    assert result.returncode == 2 and "[cuda-compiler]" in result.stderr and "Traceback" not in result.stderr


def config_only(folder, out):
    out.mkdir()
    shutil.copy(f"{folder}/config.json", out)
    return str(out)


@pytest.mark.usefixtures("few_devices")
@pytest.mark.parametrize("kind", [config.PPO, config.DPO])
@pytest.mark.slow
def test_a_plan_has_the_programs_and_the_resident_bytes_of_the_real_run(zoo, tmp_path, monkeypatch, kind):
    def settings(actor, judge):
        rows = [config.Source(write_jsonl(tmp_path / "held_out.jsonl", pair_rows(3, seed=5)))]
        if kind is config.DPO:
            model = config.Model(actor, lora=config.LoRA(2), quantize="nf4")
            return offline_config(kind, zoo, tmp_path, model=model, max_tokens=48, eval_data=rows)
        models = {"actor": config.Model(actor), "critic": config.Critic(judge), "rewards": [config.RewardModel(judge)]}
        return online_config(
            kind, zoo, tmp_path, pretrain=config.Pretrain(rows, max_tokens=48), eval_data=rows, **models
        )

    def context():
        return Context.on_devices(config.Mesh(fsdp=2), 64, platform=PLAIN_GPU)

    monkeypatch.setattr(Lengths, "of", lambda datasets: Lengths(48, 96, 20, 9))  # All that shapes take from the data.
    bare = settings(config_only(zoo(), tmp_path / "a"), config_only(zoo(head="score"), tmp_path / "b"))
    with with_stand_ins(bare) as stand_in:
        planned = make_trainer(stand_in, context())
    stage, called, call = make_trainer(settings(zoo(), zoo(head="score")), context()), {}, Program.__call__
    for train_state in stage.train_states.values():
        train_state.load(0, None)
    for model in stage.frozen_models:
        model.load()
    monkeypatch.setattr(
        Program, "__call__", lambda self, *arguments: call(called.setdefault(self.name, self), *arguments)
    )
    stage.step(1), stage.evaluate(1)
    assert {program.name: program.trace().lower().as_text() for program in planned.programs} == {
        name: program.trace().lower().as_text() for name, program in called.items()
    }
    held = jax.tree.leaves(
        [[model.weights for model in stage.models], [train_state.arrays for train_state in stage.train_states.values()]]
    )
    distinct = {id(array): array for array in held}.values()
    assert sum(resident_bytes(planned).values()) == sum(array.addressable_shards[0].data.nbytes for array in distinct)


@pytest.mark.usefixtures("few_devices")
@pytest.mark.slow
def test_a_rehearsal_makes_the_calls_of_a_real_step_with_the_same_completions(zoo, tmp_path, monkeypatch):
    rollout = {"prompts_per_step": 20, "max_new_tokens": 12, "engine": config.JaxSampler(slots=4)}
    options = {"rewards": [config.RewardModel(zoo(head="score"))], "minibatches": 2, "microbatch_tokens": 32}
    settings = online_config(config.PPO, zoo, tmp_path, rollout=rollout, **options)
    (real, _), calls, call = start(settings), collections.Counter(), Program.__call__
    sampler, by_seed = real.collector.engine, {}
    poll = sampler.poll

    def noting():
        results = poll()
        by_seed.update({request.seed: result.ids for request, result in results.items()})
        return results

    sampler.poll = noting
    with monkeypatch.context() as patch:
        patch.setattr(Program, "__call__", lambda self, *given: calls.update([self.name]) or call(self, *given))
        metrics = real.step(1).metrics
    monkeypatch.setattr(rehearsal, "_completion", lambda seed, limit: by_seed[seed])
    uses = rehearsal.rehearse(make_trainer(settings, Context.on_devices(None, 32)), settings)
    assert {name: use[CALL] for name, use in uses.items() if use[CALL]} == calls
    assert calls["decode"] > 3 and calls["actor gradient"] > 2
    assert math.isclose(uses["decode"][DECODE_LOOP], sum(map(len, by_seed.values())) / metrics["sampler/slot_use"] / 4)
    assert uses["actor gradient"][CHUNK_LOOP] == calls["actor gradient"]


@pytest.mark.usefixtures("few_devices")
@pytest.mark.parametrize("kind", [config.Distill, config.KTO])
def test_stand_ins_serve_a_teacher_a_judge_and_labelled_rows(zoo, tmp_path, kind):
    if kind is config.KTO:
        settings, expected = offline_config(kind, zoo, tmp_path), {"gradient": 1, "logprobs": 1, "reference": 2}
    else:
        options = {"teacher": zoo("gpt2"), "rewards": config.JudgeReward("http://127.0.0.1:1"), "data": pair_rows(2)}
        settings = online_config(kind, zoo, tmp_path, **options, policy_loss=lambda inputs: -inputs.logprobs)
        expected = {"actor gradient": 1, "actor update": 1}
    with with_stand_ins(settings) as stand_in:
        trainer = make_trainer(stand_in, Context.on_devices(None, 4096, platform=PLAIN_GPU))
        uses = rehearsal.rehearse(trainer, stand_in)
    calls = {
        name: sum(use[CALL] for sized, use in uses.items() if sized.split("-token ")[-1] == name) for name in expected
    }
    assert calls == expected
    assert resident_bytes(trainer)["reference weights" if kind is config.KTO else "teacher weights"] > 0


@pytest.mark.usefixtures("few_devices")
def test_an_actor_and_a_reward_model_may_share_a_folder_and_then_share_their_weights(zoo, tmp_path):
    models = {"actor": config.Model(zoo(), lora=config.LoRA(2)), "rewards": config.RewardModel(zoo())}
    with with_stand_ins(online_config(config.GRPO, zoo, tmp_path, **models)) as stand_in:
        resident = resident_bytes(make_trainer(stand_in, Context.on_devices()))
    assert [size for name, size in resident.items() if name.startswith("reward")] == [4 * 32]  # Its head alone.


@pytest.mark.usefixtures("few_devices")
def test_an_offloaded_optimiser_is_counted_on_the_host_and_not_on_the_chip(zoo, tmp_path):
    model = config.Model(zoo(), optimizer=config.Optimizer(offload=True))
    settings = offline_config(config.SFT, zoo, tmp_path, model=model, mesh=config.Mesh(fsdp=2))
    memory = Memory.of(make_trainer(settings, Context.on_devices(settings.mesh)), {}, 0)
    assert memory.resident["model optimiser"] == 4  # The count of updates.
    assert memory.on_host == {"model optimiser": 2 * memory.resident["model weights"]}


@pytest.mark.usefixtures("few_devices")
@pytest.mark.parametrize(
    ("limit", "remedy"),
    [
        (90, ["model.remat=True"]),
        (60, ["mesh.sequence=2", "mesh.fsdp=None"]),
        (35, ["model.remat=True", "mesh.sequence=2", "mesh.fsdp=None", "model.optimizer.offload=True"]),
        (20, ["model.remat=offload", "mesh.sequence=2", "mesh.fsdp=None", "model.optimizer.offload=True"]),
        (10, []),
    ],
)
def test_a_remedy_is_the_first_change_that_is_enough_or_else_those_that_help(zoo, tmp_path, limit, remedy):
    settings = offline_config(config.SFT, zoo, tmp_path, mesh=config.Mesh(fsdp=2))

    def attempt(arguments, _):
        """One long sequence, for which a smaller microbatch does nothing."""
        changed = apply_overrides(settings, arguments)
        activations = {None: 80, True: 50, "offload": 20}[changed.model.remat] // changed.mesh.sequence
        need = 5 + activations + 15 * (not changed.model.optimizer.offload)
        return Obstacle("4096-token gradient", need) if need > limit else None

    changes = list(changes_to_try(settings, make_trainer(settings, Context.on_devices(settings.mesh))))
    assert find_remedy(attempt([], None), changes, attempt) == [f"--config.{each}" for each in remedy]


@pytest.mark.usefixtures("few_devices")
def test_an_agent_is_planned_without_starting_its_tools(zoo, tmp_path):
    rollout = {"tools": [config.MCP("no-such-program")]}
    with with_stand_ins(agent_config(config.GRPO, zoo, tmp_path, rollout=rollout, rewards=len)) as stand_in:
        trainer = make_trainer(stand_in, Context.on_devices(None, 4096, platform=PLAIN_GPU))
        uses = rehearsal.rehearse(trainer, stand_in)
    assert trainer.collector.engine.decoding.cache_shape.longest == 64 + 160 - 1
    assert [program.name for program in trainer.programs[:4]] == [
        "sampler weights",
        "sampler cache",
        "prefill",
        "decode",
    ]
    assert uses["decode"][DECODE_LOOP] > 0 and uses["actor update"][CALL] == 1


@pytest.mark.parametrize("count", [1, 8, 64, 1024])
def test_a_plans_largest_microbatch_covers_data_whose_rows_are_all_at_the_limit(count):
    context = Context.on_devices(platform=PLAIN_GPU)
    real = context.batch_shape(512, Lengths(512, 512, 512, 0), count)
    context.is_planned = True
    assert context.batch_shape(512, Lengths(512, 512, 190, 120), count).sizes[-1] >= real.sizes[-1]


@pytest.mark.usefixtures("few_devices")
def test_with_extra_prompts_a_rehearsal_gives_the_mean_step(zoo, tmp_path):
    # No completion ends early, so one step in three decodes all nine groups, and the others nothing.
    settings = online_config(config.GRPO, zoo, tmp_path, rollout={"extra_prompts": 6, "stop_token_ids": []})
    uses = rehearsal.rehearse(make_trainer(settings, Context.on_devices()), settings)
    assert uses["decode"][DECODE_LOOP] * 9 == pytest.approx(9 * 6) and uses["actor update"][CALL] == 1
