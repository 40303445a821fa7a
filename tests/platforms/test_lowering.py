"""Every program lowers for CUDA with cuDNN and for TPU with splash attention. That needs neither compiler."""

import itertools
import math
import re
from dataclasses import replace

import jax
import jax.extend
import jax.numpy as jnp
import pytest

from benchmarks.counted.launches import model_of_depth, planned
from benchmarks.counted.plans import CONFIGS
from jaxrlhf import config
from jaxrlhf.batching.shapes import BatchShape
from jaxrlhf.commands.planning.absent import CUDNN_CALL, absent_cudnn
from jaxrlhf.config.loading import load_config
from jaxrlhf.core.language import language_loss
from jaxrlhf.hf.folder import open_model
from jaxrlhf.models.compute import Compute
from jaxrlhf.models.heads import Head
from jaxrlhf.models.network import Network
from jaxrlhf.models.passes import GradientPass
from jaxrlhf.runtime.context import Context
from jaxrlhf.runtime.platform import CPU, GPU, TPU
from jaxrlhf.training.loop import make_trainer
from tests.agents.helpers import Echo
from tests.agents.setups import SIZES, agent_config
from tests.harness import offline_config, online_config, pair_rows
from tests.marks import EXHAUSTIVE, exhaustive
from tests.tiny import write_jsonl

PLATFORMS = {"cuda": (GPU, CUDNN_CALL), "tpu": (TPU, "splash_mqa_fwd")}
AT_REAL_WIDTHS = ["ppo_llama2_7b", "qwen3_moe", "qwen3_5"]
PAGED_KERNEL = 'kernel_name = "paged_attention"'
MESHES = {"one": config.Mesh(fsdp=1), "eight": config.Mesh(fsdp=8), "tensor": config.Mesh(2, fsdp=2, tensor=2)}
STAGES = ["PPO", "GRPO", "PPO on vLLM", "SFT", "RewardTraining", "DPO"]
# Other stages take these stages' kernels and most of their programs to both.
ONLY_TARGET_IN_CI = {"PPO on vLLM": "cuda", "SFT": "tpu", "RewardTraining": "cuda", "Distill": "tpu", "KTO": "cuda"}
WITHOUT_A_FUSED_KERNEL = ("sampler ", "prefill", "decode", " gradients", " update", "perturbation")


def settings_for(stage, lora, zoo, folder):
    """Between them, the stages have every kind of program, and sliding, global and bidirectional attention."""
    rows = [row | {"good_answers": ["red cat"]} for row in pair_rows(8)]
    data = [config.Source(write_jsonl(folder / "data.jsonl", rows))]
    options = {"lora": config.LoRA(2), "quantize": "nf4" if stage == "GRPO" else None} if lora else {}
    model = config.Model(zoo("gemma3" if stage in ("GRPO", "DPO") else "llama"), **options)
    common, critic = {"data": data, "eval_data": data}, config.Critic(zoo(head="score"), **options)
    if stage == "PPO":
        common |= {"critic": critic, "rewards": [config.RewardModel(critic.path)], "pretrain": config.Pretrain(data)}
    elif stage == "GRPO":
        common["rewards"] = [config.RewardModel(zoo("bert", "score")), config.SimilarityReward(zoo("bert", "none"))]
    elif stage == "PPO on vLLM":
        engine = config.VLLM(urls=["http://127.0.0.1:1"])
        common |= {"critic": critic, "update_epochs": 2, "rollout": {"engine": engine}}
    elif stage == "GRPO with turns":
        model = replace(model, path=zoo("gemma3", **SIZES))
        return agent_config(config.GRPO, zoo, folder, rollout={"environment": Echo}, actor=model)
    elif stage == "Distill":
        common |= {"teacher": zoo("gemma3"), "rollout": {"top_k": 9}, "truncation_correction": True}
    else:
        return offline_config(getattr(config, stage), zoo, folder, model=model, max_tokens=200, **common)
    return online_config(getattr(config, stage.split()[0]), zoo, folder, actor=model, **common)


def stage_on(target, settings):
    return make_trainer(settings, Context.on_devices(settings.mesh, platform=PLATFORMS[target][0]))


def lowered(program, target):
    with absent_cudnn("9.0"):
        return program.trace().lower(lowering_platforms=(target,)).as_text()


def case(stage, lora, mesh, target):
    is_quick = (stage, mesh) in (("PPO", "eight"), ("DPO", "tensor"))
    is_in_ci = mesh == "tensor" and ONLY_TARGET_IN_CI.get(stage, target) == target
    marks = pytest.mark.slow if is_in_ci else EXHAUSTIVE
    return pytest.param(stage, lora, mesh, target, marks=[] if is_quick else marks)


def covering_cases():
    """Each stage meets each mesh on each platform, and LoRA is on in every second case."""
    for (a, stage), (b, mesh), (c, target) in itertools.product(*map(enumerate, (STAGES, MESHES, PLATFORMS))):
        yield case(stage, (a + b + c) % 2 == 0, mesh, target)


@pytest.mark.usefixtures("few_devices")
@pytest.mark.parametrize(
    ("stage", "lora", "mesh", "target"),
    list(covering_cases())
    + [case(stage, False, "tensor", target) for stage in ("Distill", "KTO", "GRPO with turns") for target in PLATFORMS]
    + [case("GRPO", True, "sequence", target) for target in PLATFORMS],
)
def test_every_program_lowers_with_the_fused_kernel(zoo, tmp_path, stage, lora, mesh, target):
    meshes = MESHES | {"sequence": config.Mesh(fsdp=2, sequence=4)}
    programs = stage_on(target, replace(settings_for(stage, lora, zoo, tmp_path), mesh=meshes[mesh])).programs
    assert len(programs) >= 4
    for program in programs:
        attends = not any(part in program.name for part in WITHOUT_A_FUSED_KERNEL)
        text = lowered(program, target)
        assert (PLATFORMS[target][1] in text) == attends, program.name
        assert (PAGED_KERNEL in text) == (target == "tpu" and program.name.endswith(("prefill", "decode")))


@pytest.mark.slow
@pytest.mark.parametrize("target", PLATFORMS)
@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma4", "gpt_oss", "qwen4_moe"])
@pytest.mark.exhaustive
def test_experts_hybrids_and_shared_keys_lower(zoo, tmp_path, name, target):
    rollout, mesh = {"environment": Echo, "replay_routing": name != "gemma4"}, config.Mesh(fsdp=2, expert=2, tensor=2)
    programs = stage_on(
        target, agent_config(config.GRPO, zoo, tmp_path, rollout=rollout, model=name, mesh=mesh)
    ).programs
    for program in programs:
        attends = not any(part in program.name for part in WITHOUT_A_FUSED_KERNEL)
        attends &= (name, target) != ("gpt_oss", "cuda")  # cuDNN takes no sinks.
        assert (PLATFORMS[target][1] in lowered(program, target)) == attends, program.name


@pytest.mark.parametrize("remat", [False, True])
@pytest.mark.parametrize("target", ["cpu", "cuda", "tpu"])
def test_a_long_gradient_pass_has_no_square_array_and_runs_attention_forward_once(zoo, target, remat):
    platform, kernel = {"cpu": (CPU, "plain"), "cuda": (GPU, "cudnn"), "tpu": (TPU, "splash")}[target]
    context, tokens = Context.on_devices(platform=platform), 32 * 1024
    compute = Compute(context.mesh, platform, jnp.dtype("bfloat16"), remat, kernel)
    network = Network(open_model(config.Model(zoo())).architecture, Head("language"), compute, trained=True)
    shape = BatchShape(context.mesh.size, tokens)
    program = GradientPass("test", network, shape, language_loss, context.meter, ("weight",)).program
    text = lowered(program, target)
    shapes = {tuple(map(int, sizes.split("x")[:-1])) for sizes in re.findall(r"tensor<((?:\d+x)+)", text)}
    assert max(map(math.prod, shapes)) <= tokens**2 / 8
    expected = {
        "cpu": ["key_blocks"] * 2,
        "cuda": ["dot_product_attention_fwd_wrapper", "dot_product_attention_bwd_wrapper"],
        "tpu": ["splash_mqa_fwd_residuals", "splash_mqa_dkv_no_residuals", "splash_mqa_dq_no_residuals"],
    }
    assert list(kernels_in(program.trace().jaxpr.jaxpr)) == expected[target]


@pytest.mark.slow
@pytest.mark.usefixtures("few_devices")
@pytest.mark.parametrize(("target", "kernel"), [("cpu", "plain"), *exhaustive(("cuda", "cudnn"), ("tpu", "splash"))])
def test_an_indexer_selects_once_and_keeps_only_a_bit_for_each_token_and_group(zoo, target, kernel):
    platform, tokens = {"cpu": CPU, "cuda": GPU, "tpu": TPU}[target], 64 * 1024
    context = Context.on_devices(platform=platform)
    compute = Compute(context.mesh, platform, jnp.dtype("bfloat16"), True, kernel)
    network = Network(open_model(config.Model(zoo("qwen4"))).architecture, Head("language"), compute, trained=True)
    shape = BatchShape(context.mesh.size, tokens)
    program = GradientPass("test", network, shape, language_loss, context.meter, ("weight",)).program
    text = lowered(program, target)
    shapes = {tuple(map(int, sizes.split("x")[:-1])) for sizes in re.findall(r"tensor<((?:\d+x)+)", text)}
    assert max(map(math.prod, shapes)) <= 1.01 * context.mesh.size * tokens**2 / (3 * 8)
    assert str(program.trace().jaxpr).count(" top_k[") == 1


def kernels_in(jaxpr):
    """Those whose results are used. The compiler drops the others."""
    used = {id(variable) for variable in [*jaxpr.outvars, *(given for each in jaxpr.eqns for given in each.invars)]}
    for equation in (each for each in jaxpr.eqns if each.effects or used & set(map(id, each.outvars))):
        name = equation.primitive.name
        if name == "pallas_call" and used & set(map(id, equation.outvars)):
            yield equation.params["name"]
        elif "attention" in name:
            yield name
        elif name == "while" and "key_blocks" in str(equation.source_info.name_stack):
            yield "key_blocks"
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from kernels_in(inner)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [*AT_REAL_WIDTHS, *exhaustive(*sorted(CONFIGS.keys() - {*AT_REAL_WIDTHS, "ppo_vllm"}))]
)
def test_shipped_configs_lower_for_a_tpu_with_the_kernels_at_their_real_widths(tmp_path, name):
    actor, reward = CONFIGS[name]
    # A hybrid's fourth layer has attention, and prefill needs no attention in the last layer.
    paths = [f"--config.actor.path={model_of_depth(actor, 5, tmp_path / 'actor')}"]
    if reward:
        judge = model_of_depth(reward, 4, tmp_path / "reward")
        paths += [f"--config.critic.path={judge}", f"--config.rewards[0].path={judge}"]
    with planned(load_config(name, paths), jax.devices(), 95 << 30, TPU) as trainer:
        texts = {
            p.name: lowered(p, "tpu") for p in trainer.programs if p.name in ("prefill", "decode", "actor gradient")
        }
    assert "splash_mqa_dkv" in texts["actor gradient"]
    assert all(PAGED_KERNEL in texts[program] for program in ("prefill", "decode"))
    assert all(("@gmm" in text) == (name == "qwen3_moe") for text in texts.values())
