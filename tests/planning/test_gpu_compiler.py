import dataclasses
import importlib.util
import json
import re

import optax
import pytest

from benchmarks.counted import launches
from benchmarks.counted.plans import CONFIGS
from jaxrlhf import config
from jaxrlhf.commands.planning import estimates
from jaxrlhf.commands.planning.absent import absent_cudnn, absent_devices
from jaxrlhf.commands.planning.hlo import parse_module
from jaxrlhf.commands.planning.machines import Machine, parse_topology
from jaxrlhf.commands.planning.plans import make_plan
from jaxrlhf.commands.planning.stand_ins import with_stand_ins
from jaxrlhf.commands.planning.summary import as_text
from jaxrlhf.commands.planning.work import CALL, Work
from jaxrlhf.config.loading import load_config
from jaxrlhf.engines.jax.backend import OWN_PAGES
from jaxrlhf.engines.jax.decoding import DECODE_LOOP
from jaxrlhf.kernels.costs import PER_KEY
from jaxrlhf.kernels.grouped.groups import GROUPED_PRODUCT
from jaxrlhf.models.logprobs import CHUNK_LOOP
from jaxrlhf.plan import plan as plan_from_python
from jaxrlhf.training.loop import make_trainer
from tests.commands import check_gpu
from tests.harness import command, write_config
from tests.planning.models import context_on, model_folder, plannable

pytestmark = [
    pytest.mark.compiler,
    pytest.mark.skipif(not importlib.util.find_spec("jax_plugins"), reason="needs [cuda-compiler]"),
]
LAYERS, HIDDEN = 12, 512
PARAMETERS_IN_A_LAYER = 13 * HIDDEN**2


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    with with_stand_ins(plannable(tmp_path_factory.mktemp("models"), LAYERS, HIDDEN)) as stand_in, absent_cudnn("9.0"):
        yield make_trainer(stand_in, context_on(Machine("h100", 8), 512))


def estimate_of(stage, name):
    return estimates.estimate(stage, next(program for program in stage.programs if program.name == name))


def test_the_counts_of_a_pass_are_the_worked_ones(stage):
    found, shape = estimate_of(stage, "reference"), stage.shape
    assert found.work[CALL].flops == LAYERS * 2 * shape.tokens * PARAMETERS_IN_A_LAYER
    assert found.work[PER_KEY].flops == LAYERS * 2 * 2 * shape.tokens * HIDDEN  # Two products with each key.
    assert found.work[CHUNK_LOOP].flops == 2 * shape.tokens * HIDDEN * 4096
    gathered = 7 / 8 * 2 * (LAYERS * PARAMETERS_IN_A_LAYER + HIDDEN * 4096)  # In bfloat16.
    assert gathered <= found.work[CALL].collective_bytes < 1.1 * gathered
    assert "tree_attention_fwd" in next(p for p in stage.programs if p.name == "reference").compiled.as_text()


def test_a_gradient_runs_each_attention_kernel_once():
    text = launches.compiled("actor gradient", "1.5B", 3).text
    assert sorted(re.findall(r" custom-call\(.*?tree_attention_(\w+)", text)) == ["dkv", "dq", "fwd"]


def test_the_output_weight_and_its_gradient_each_move_once_in_bfloat16(stage):
    estimate_of(stage, "actor gradient")
    module = parse_module(next(p for p in stage.programs if p.name == "actor gradient").compiled.as_text())
    moved = [
        (instruction.opcode.removesuffix("-start"), operand.results[0].dtype, computation is module.entry)
        for computation in module.computations.values()
        for instruction in computation.instructions
        if re.fullmatch("(all-gather|all-reduce|reduce-scatter)(-start)?", instruction.opcode)
        for operand in instruction.operands
        if 4096 in operand.results[0].shape
    ]
    assert sorted(moved) == [("all-gather", "bf16", True), ("reduce-scatter", "bf16", True)]


def test_decoding_reads_the_weights_once_for_each_token_and_a_page_once_and_gathers_nothing(stage):
    work, sizes = estimate_of(stage, "decode").work, stage.collector.engine.sizes
    weights = 2 * (LAYERS * PARAMETERS_IN_A_LAYER + HIDDEN * 4096)
    assert weights < work[DECODE_LOOP].bytes_moved < 1.25 * weights
    assert work[OWN_PAGES].bytes_moved == 2 * 2 * LAYERS * sizes.slots[0] * sizes.decoding.cache_shape.page * HIDDEN
    assert work[DECODE_LOOP].collective_bytes < 100 and work[DECODE_LOOP].host_waits == 0
    assert 10 * LAYERS < work[DECODE_LOOP].launches < 30 * LAYERS


@pytest.mark.parametrize("size", ["1.5B", pytest.param("30B-A3B", marks=pytest.mark.exhaustive)])
def test_a_decoding_layer_has_no_open_loop_and_a_run_of_steps_is_one_graph(size):
    found = launches.decoding_layer(size)
    assert found["loops of data-dependent length"] == found["launches outside them"] == 0
    assert found["command buffers in a run of steps"] == 1
    assert size != "1.5B" or 10 < found["kernels"] <= 25


def test_an_expert_layer_takes_few_kernels_no_loop_and_no_copy():
    found = launches.expert_layer()
    assert 20 < found["kernels"] <= 350 and found["loops"] == found["copies of its experts"] == 0


def test_a_layers_collectives_overlap_products():
    found = launches.collectives()
    assert found["collectives"] >= 3 and found["that overlap no product"] <= 2


@pytest.mark.exhaustive
def test_top_p_takes_four_passes():
    assert 0 < launches.top_p_passes()["passes"] <= 4


@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "cards"), [("ppo_llama2_7b", 8), ("qwen3_moe", 16)])
def test_shipped_configs_compile_with_the_kernels_in_them(tmp_path, name, cards):
    machine, (actor, reward) = Machine("h100", cards), CONFIGS[name]
    paths = [f"--config.actor.path={launches.model_of_depth(actor, 2, tmp_path / 'actor')}"]
    if reward:
        judge = launches.model_of_depth(reward, 2, tmp_path / "reward")
        paths += [f"--config.critic.path={judge}", f"--config.rewards[0].path={judge}"]
    with launches.planned(load_config(name, paths), absent_devices(machine), machine.chip.memory) as trainer:
        programs = {p.name: p for p in trainer.programs if p.name in ("prefill", "decode", "actor gradient")}
        for program in programs.values():
            estimates.estimate_whole(program)
    for label, program in programs.items():
        text = program.compiled.as_text()
        assert ("tree_attention_dkv" if label == "actor gradient" else "paged_attention") in text
        kernels = [line for line in text.splitlines() if 'custom_call_target="mosaic_gpu' in line]
        assert any(GROUPED_PRODUCT in line for line in kernels) == (name == "qwen3_moe")


@pytest.mark.parametrize("name", ["prefill", "decode"])
def test_two_small_depths_give_the_figures_of_the_full_one(stage, name):
    found = estimate_of(stage, name)
    whole = estimates.estimate_whole(next(program for program in stage.programs if program.name == name))
    assert found.working_bytes == pytest.approx(whole.working_bytes, rel=0.03)
    ours, theirs = (dataclasses.astuple(sum(side.work.values(), Work())) for side in (found, whole))
    assert ours == pytest.approx(theirs, rel=0.03)


@pytest.mark.exhaustive
def test_the_shipped_vllm_config_leaves_two_cards_to_vllm(tmp_path):
    actor, judge = model_folder(tmp_path / "actor", 2, 256), model_folder(tmp_path / "judge", 2, 256)
    paths = [f"--config.actor.path={actor}", f"--config.critic.path={judge}", f"--config.rewards[0].path={judge}"]
    plan = make_plan(load_config("ppo_vllm", paths), parse_topology("h200"))
    assert plan.fits and (str(plan.machine), plan.mesh) == ("h200-8", {"data": 3, "fsdp": 2, "tensor": 1})
    assert plan.vllm[:3] == (2, int(0.9 * plan.machine.chip.memory), 2 * (2 * 13 * 256**2 + 2 * 256 * 4096))
    assert "decode" not in plan.work and plan.calls["actor update"] == 1
    assert "host waits" in as_text(plan) and "vLLM's activations" in as_text(plan)


@pytest.mark.exhaustive
def test_a_name_without_a_count_finds_the_smallest_machine_and_its_settings_fit_there(tmp_path):
    # 1.7 billion parameters with Adam and gradients take 28 GB, and activations then decide.
    model = config.Model(model_folder(tmp_path / "model", 32, 2048), remat=False)
    settings = config.SFT(
        "none", model=model, data=[config.Source("absent.jsonl")], microbatch_tokens=16384, batch_size=256
    )
    options = ["--config", write_config(tmp_path / "c.py", settings), "--json", "--topology"]
    found = plan_from_python(settings, "a100-40gb")
    assert found["fits"] and found["topology"] == "a100-40gb-2" and found["microbatch_tokens"] < 16384
    assert found["step_seconds_lower_bound"] >= found["programs"]["gradient"]["flops"] / 312e12 > 0

    refused = command("plan", *options, "a100-40gb-2")
    assert refused.returncode == 3 and "It fits with --config." in refused.stderr
    assert json.loads(refused.stdout)["step_seconds_lower_bound"] is None


def estimate_sft(folder, name, **options):
    model = config.Model(model_folder(folder, LAYERS, 2048), **options)
    settings = config.SFT("none", model=model, data="absent.jsonl", max_tokens=2048)
    with with_stand_ins(settings) as stand_in:
        trainer = make_trainer(stand_in, context_on(Machine("h100", 2), 2048))
    return trainer, estimate_of(trainer, name)


# A layer is 1/12 of the state, and the largest weight 3/13. Each is there before and after. Muon also multiplies.
@pytest.mark.parametrize(
    ("algorithm", "share"),
    [("adamw", 0.2), pytest.param("muon", 0.7, marks=pytest.mark.exhaustive), (optax.adam, 0.5)],
)
def test_an_update_brings_only_a_part_of_an_offloaded_state_to_the_card(tmp_path, algorithm, share):
    optimizer = config.Optimizer(algorithm=algorithm, offload=True)
    trainer, found = estimate_sft(tmp_path / "model", "model update", optimizer=optimizer)
    train_state = trainer.train_states["actor"]
    memory = train_state.programs[1].compiled.memory_analysis()
    assert memory.host_argument_size_in_bytes == memory.host_alias_size_in_bytes == train_state.offloaded_bytes > 1e9
    assert memory.temp_size_in_bytes < share * train_state.offloaded_bytes and found.host_bytes == 0


@pytest.mark.exhaustive
def test_offloading_moves_each_layers_input_from_the_card_to_the_host(tmp_path):
    kept, moved = (estimate_sft(tmp_path / str(remat), "gradient", remat=remat)[1] for remat in (True, "offload"))
    inputs = LAYERS * 2048 * 2048 * 2
    assert kept.host_bytes == 0 and moved.host_bytes == inputs
    assert moved.working_bytes < kept.working_bytes - inputs


@pytest.mark.exhaustive
def test_a_plan_names_offloading_where_the_optimiser_is_too_large(tmp_path):
    # Weights, gradients and each of Adam's two parts take 16 GiB, of 59.
    model = model_folder(tmp_path / "model", 20, 4096)
    settings = config.SFT("none", model=model, data="absent.jsonl", batch_size=1, max_tokens=64)
    plan = make_plan(settings, [Machine("h100", 1)])
    assert not plan.fits and plan.advice == "It fits with --config.model.optimizer.offload=True"


def test_weights_that_cannot_fit_are_not_compiled_and_vllm_needs_room_too(tmp_path):
    plan = make_plan(plannable(tmp_path, 80, 4096, config.VLLM()), [Machine("h100", 2)])
    assert not plan.fits and not plan.memory.phases and "lora" in plan.memory.advice
    assert not plan.vllm.fits and "memory_share" in plan.advice


def test_the_gpu_check_plans_its_workload(tmp_path):
    status, checks = check_gpu(tmp_path, "--only", "plan")
    assert status == 0 and checks["plan"]["figures"]["fits"]
