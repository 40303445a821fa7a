import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[2] / "tpu_scripts"


def test_shell_passes_shellcheck():
    shellcheck = shutil.which("shellcheck", path=sysconfig.get_path("scripts")) or "shellcheck"
    files = [*SCRIPTS.glob("*.sh"), SCRIPTS / "slurm.sbatch", Path(__file__).with_name("fake_tools.sh")]
    done = subprocess.run([shellcheck, *files], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    ("status", "restarts", "requeued"), [(0, 0, False), (1, 0, False), (75, 0, True), (75, 10, False)]
)
def test_slurm_requeues_only_a_saved_run(cloud, status, restarts, requeued):
    slurm = {"SLURM_JOB_ID": "7", "SRUN_STATUS": str(status)}
    if restarts:  # Slurm sets it only after a restart.
        slurm["SLURM_RESTART_COUNT"] = str(restarts)
    done = subprocess.run(["bash", SCRIPTS / "slurm.sbatch", "--config", "it's a.py"], env=cloud.environment | slurm)
    assert done.returncode == status
    assert (cloud.folder / "srun").read_text().endswith("jaxrlhf.train\0--config\0it's a.py\0")
    assert [path.read_text() for path in cloud.folder.glob("scontrol")] == (["requeue 7\n"] if requeued else [])
