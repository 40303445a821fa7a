"""Every program lowers for CUDA with cuDNN and for TPU with splash attention. That needs neither compiler."""

import itertools
from dataclasses import replace

import jax
import pytest

from jaxrlhf import config
from jaxrlhf.commands.planning.absent import CUDNN_CALL, absent_cudnn
from jaxrlhf.runtime.context import Context
from jaxrlhf.runtime.platform import HOPPER, TPU
from jaxrlhf.runtime.programs import Program, shardings_of
from jaxrlhf.stages.loop import make_trainer
from tests.harness import offline_config, online_config, pair_rows
from tests.tiny import write_jsonl

PLATFORMS = {"cuda": (HOPPER, CUDNN_CALL), "tpu": (TPU, "splash_mha_fwd")}
MESHES = {"one": config.Mesh(fsdp=1), "eight": config.Mesh(fsdp=8), "tensor": config.Mesh(2, fsdp=2, tensor=2)}
STAGES = ["PPO", "GRPO", "PPO on vLLM", "SFT", "RewardTraining", "DPO"]
WITHOUT_A_FUSED_KERNEL = ("sampler ", "decode", " gradients", " update", "perturbation")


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
    is_quick = (stage, lora, mesh) in (("PPO", False, "eight"), ("DPO", True, "tensor"))
    return pytest.param(stage, lora, mesh, target, marks=[] if is_quick else pytest.mark.slow)


@pytest.mark.usefixtures("few_devices")
@pytest.mark.parametrize(
    ("stage", "lora", "mesh", "target"),
    list(itertools.starmap(case, itertools.product(STAGES, (False, True), MESHES, PLATFORMS)))
    + [case(stage, False, "tensor", target) for stage in ("Distill", "KTO") for target in PLATFORMS],
)
def test_every_program_lowers_with_the_fused_kernel(zoo, tmp_path, stage, lora, mesh, target):
    programs = stage_on(target, replace(settings_for(stage, lora, zoo, tmp_path), mesh=MESHES[mesh])).programs
    assert len(programs) >= 4
    for program in programs:
        attends = not any(part in program.name for part in WITHOUT_A_FUSED_KERNEL)
        assert (PLATFORMS[target][1] in lowered(program, target)) == attends, program.name


def test_lowering_notices_a_prefill_that_spans_the_trainers_mesh_and_the_samplers(zoo, tmp_path):
    sampler = stage_on("cuda", online_config(config.PPO, zoo, tmp_path)).collector.engine
    decoding, (cache, slots, _, arrivals) = sampler.decoding, sampler.run.admit.inputs
    assert decoding.mesh.size == jax.device_count() and decoding.mesh != decoding.network.mesh

    def in_one(weights, batch, cache, slots, arrivals):
        return decoding.admit(cache, slots, decoding.prefill(weights, batch), arrivals)

    inputs = (*sampler.run.prefill.inputs, cache, slots, arrivals)
    with pytest.raises(ValueError, match="mesh should be the same"):
        lowered(Program("prefill", in_one, inputs, shardings_of((cache, slots))), "cuda")
