"""setup.cfg's ranges, and the files that scripts/lock.sh makes of them."""

import configparser
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from jaxrlhf.engines.vllm.requirements import FIRST_UNCHECKED_VERSION, OLDEST_VERSION

ROOT = Path(__file__).parents[1]
SETUP = configparser.ConfigParser()
SETUP.read(ROOT / "setup.cfg")
LOCKED_EXTRAS = {
    "default": "test gcs math wandb tpu cuda13 cuda-compiler",
    "cuda": "gcs math wandb cuda",
    "vllm": "gcs math wandb cuda13 vllm",
    "floors": "test gcs math wandb",
}


def required(extras):
    texts = [SETUP["options"]["install_requires"], *(SETUP["options.extras_require"][name] for name in extras.split())]
    return [Requirement(line) for text in texts for line in text.splitlines() if line]


def pins(name, python):
    lines = (ROOT / f"constraints/{name}.txt").read_text().splitlines()
    where = {"python_full_version": python, "sys_platform": "linux", "platform_machine": "x86_64"}
    found = (Requirement(line) for line in lines if not line.startswith("#"))
    return {r.name: Version(str(r.specifier)[2:]) for r in found if not r.marker or r.marker.evaluate(where)}


@pytest.mark.parametrize("python", ["3.11.7", "3.12.1", "3.13.0"])
@pytest.mark.parametrize("name", LOCKED_EXTRAS)
def test_each_file_pins_all_of_its_requirements_within_their_ranges(name, python):
    pinned = pins(name, python)
    for requirement in required(LOCKED_EXTRAS[name]):
        if not requirement.marker or requirement.marker.evaluate({"python_version": python.rpartition(".")[0]}):
            assert pinned[canonicalize_name(requirement.name)] in requirement.specifier, "Run scripts/lock.sh."
    assert not {"nvidia-nccl-cu12", "nvidia-nccl-cu13"} <= pinned.keys()


def test_every_requirement_has_a_floor_and_the_floors_file_holds_just_those():
    pinned = pins("floors", "3.11.7")
    for extra in SETUP["options.extras_require"]:
        for requirement in required(extra):
            [floor] = (Version(part.version) for part in requirement.specifier if part.operator in (">=", "=="))
            if extra in LOCKED_EXTRAS["floors"].split():
                assert pinned[canonicalize_name(requirement.name)] == floor, requirement


def test_cuda_12_cannot_be_installed_beside_vllm_and_vllms_range_is_the_checked_one():
    ranges = {requirement.name: requirement.specifier for requirement in required("cuda vllm")}
    assert pins("vllm", "3.12.1")["cuda-toolkit"] not in ranges["cuda-toolkit"]
    assert ranges["vllm"] == f">={OLDEST_VERSION},<{FIRST_UNCHECKED_VERSION}"


def test_a_wheel_gets_every_package():
    found = {".".join(file.parent.relative_to(ROOT).parts) for file in ROOT.glob("jaxrlhf/**/*.py")}
    assert set(SETUP["options"]["packages"].split()) == found | {"jaxrlhf.configs", "jaxrlhf.configs.data"}
