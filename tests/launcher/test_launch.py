"""Whole runs of the launcher and the real worker scripts, against the stand-in gcloud."""

import shlex
import shutil
import signal
import subprocess

import pytest

pytestmark = pytest.mark.slow

BILLING_WARNING = "python -m tpu_scripts delete demo --project=p --zone=z"


def test_a_run_finishes_once_on_each_worker_though_gcloud_stumbles(cloud):
    for name in ("lose-create-answer", "fail-ssh", "fail-scp", "fail-delete", "repeat-commands"):
        cloud.set(name, 1)
    cloud.run("launch", "--spot", "--create-flag=--network=mine")
    assert cloud.starts() == [1, 1]
    assert not cloud.has_slice
    (create,) = cloud.calls("create")
    assert {"--spot", "--network=mine", "--accelerator-type=v5litepod-16"} < set(create)
    assert "--runtime-version=v2-alpha-tpuv5-lite" in create


def test_arguments_files_and_tokens_reach_the_workers(cloud):
    tokens = {"HF_TOKEN": "hf_secret'$(false) x", "WANDB_API_KEY": "wandb_secret", "JUDGE_KEY": "judge_secret"}
    cloud.environment.update(tokens, UNRELATED="1")
    for name in ("data/a b.jsonl", "requirements.txt", ".env", "runs/old", "env/pyvenv.cfg"):
        (cloud.config.parent / name).parent.mkdir(exist_ok=True)
        (cloud.config.parent / name).touch()
    overrides = ['--config.data[0].system_prompt=It\'s  "so" $HOME `id` \\ * é\nnext;', "--config.seed="]
    cloud.trainer('echo "keys $HF_TOKEN $JUDGE_KEY"')
    done = cloud.run("launch", *overrides, "--allow-changes", "--env=JUDGE_KEY", "--keep")

    train = ["-u", "-m", "jaxrlhf.train", "--config=my config.py", "--config.run_dir=gs://bucket/run"]
    assert cloud.seen("arguments") == [*train, *overrides, "--allow-changes"]
    assert set(cloud.seen("files", "\n")) == {"./my config.py", "./data/a b.jsonl", "./requirements.txt"}
    pinned, own = (cloud.folder / "installs").read_text().splitlines()[:2]
    assert pinned.endswith(".[tpu,gcs,math,wandb] --constraints constraints/default.txt") and "requirements.txt" in own
    environment = dict(entry.split("=", 1) for entry in cloud.seen("environment"))
    assert tokens.items() < environment.items()
    assert not {"UNRELATED", "TPU_SKIP_MDS_QUERY"} & set(environment)
    assert done.stderr.count("[host-w-1] keys $HF_TOKEN $JUDGE_KEY\n") == 1
    assert "_secret" not in done.stdout + done.stderr + str(cloud.calls())
    assert "keys $HF_TOKEN" in cloud.run("logs").stdout
    for leftover in ("tmp/*", "homes/*/*.tar.gz", "homes/*/.jaxrlhf/job/environment"):
        assert not list(cloud.folder.glob(leftover))


@pytest.mark.parametrize(
    ("variables", "place", "sent"),
    [
        ({}, ".cache/huggingface/token", "hf_stored_secret"),
        ({"HF_HOME": "~/hub", "HF_TOKEN": ""}, "hub/token", "hf_stored_secret"),
        ({"HF_TOKEN": "hf_shell_secret"}, ".cache/huggingface/token", "hf_shell_secret"),
        ({"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}, ".cache/huggingface/token", None),
    ],
)
def test_the_token_of_hf_auth_login_reaches_the_workers(cloud, variables, place, sent):
    (cloud.folder / place).parent.mkdir(parents=True)
    cloud.set(place, "hf_stored_secret\n")
    cloud.environment.update(variables)
    cloud.trainer('echo "key ${HF_TOKEN-}"')
    assert "_secret" not in cloud.run("launch").stderr
    assert dict(entry.split("=", 1) for entry in cloud.seen("environment")).get("HF_TOKEN") == sent


@pytest.mark.parametrize(
    ("passphrase", "in_agent", "status"), [(None, False, 0), ("", False, 0), ("words", True, 0), ("words", False, 2)]
)
def test_an_ssh_agent_with_other_keys_does_not_cost_a_slice(cloud, passphrase, in_agent, status):
    def run(*command):
        subprocess.run(command, env=cloud.environment, cwd=cloud.folder / ".ssh", check=True, capture_output=True)

    (cloud.folder / ".ssh").mkdir()
    cloud.environment["SSH_AUTH_SOCK"] = socket = str(cloud.folder.parent / "agent")  # Its path must be short.
    with subprocess.Popen([shutil.which("ssh-agent"), "-D", "-a", socket], stdout=subprocess.PIPE) as agent:
        try:
            agent.stdout.readline()
            for name in ["other"] + ["google_compute_engine"] * (passphrase is not None):
                run("ssh-keygen", "-t", "ed25519", "-N", "", "-f", name)
                if name == "other" or in_agent:
                    run("ssh-add", name)
            if passphrase:
                run("ssh-keygen", "-p", "-P", "", "-N", passphrase, "-f", "google_compute_engine")
            errors = cloud.run("launch", "--retry-seconds=0", status=status).stderr
        finally:
            agent.terminate()
    assert (cloud.folder / "saw-agent").exists() == in_agent
    assert ("Run: ssh-add" in errors and not cloud.calls()) if status else cloud.starts() == [1, 1]


@pytest.mark.parametrize("sign", ["request", "node", "silence"])
def test_a_preemption_that_cuts_the_connection_resumes_on_a_new_slice(cloud, sign):
    launcher = cloud.running(*(["--retry-seconds=0"] if sign == "silence" else []))
    if sign == "request":
        cloud.set_state("SUSPENDED", "SERVICE")
    elif sign == "node":
        cloud.set("homes/preempted")
    else:
        cloud.set("fail-ssh", 2)
    assert ("stopped answering" if sign == "silence" else "was preempted") in cloud.end(launcher).stderr
    assert cloud.starts() == [2, 2]
    assert len(cloud.calls("create")) == 2
    assert not cloud.has_slice


@pytest.mark.parametrize("status", [75, 1])
def test_an_exit_just_before_a_preemption_is_one_restart(cloud, status):
    cloud.trainer(f"[[ $START == 2 ]] || exit {status}")
    launcher = cloud.begin("launch", "--grace-seconds=50", "--max-restarts=1")
    next(line for line in launcher.stderr if f"exited with status {status}" in line)
    cloud.set_state("SUSPENDING", "SERVICE")
    cloud.end(launcher)
    assert cloud.starts() == [2, 2]
    assert len(cloud.calls("create")) == 2


def test_exit_75_resumes_on_a_healthy_slice_a_bounded_number_of_times(cloud):
    cloud.trainer("sleep 0.1; [[ $WORKER == 0 ]] || exit 75; sleep 60")
    assert "Gave up" in cloud.run("launch", "--max-restarts=1", status=75).stderr
    assert cloud.starts() == [2, 2]
    assert len(cloud.calls("create")) == 1
    assert not cloud.has_slice


def test_a_reboot_resumes(cloud):
    launcher = cloud.running()
    cloud.power_off()
    assert "rebooted" in cloud.end(launcher).stderr
    assert cloud.starts() == [2, 2]


def test_one_failed_worker_ends_the_run_while_the_other_hangs(cloud):
    cloud.trainer("[[ $WORKER == 1 ]] || sleep 60; echo Out of memory >&2; exit 1")
    errors = cloud.run("launch", status=1).stderr
    assert "[host-w-1] Out of memory" in errors and "host-w-1: exit status 1" in errors
    assert cloud.starts() == [1, 1]
    assert not cloud.has_slice


def test_a_kept_slice_takes_the_corrected_run(cloud):
    cloud.trainer("[[ $START == 1 ]] || exit 0; [[ $WORKER == 1 ]] || sleep 60; exit 2")
    assert BILLING_WARNING in cloud.run("launch", "--keep", status=2).stderr
    cloud.run("launch")
    assert cloud.starts() == [2, 2]
    assert len(cloud.calls("create")) == 1


@pytest.mark.parametrize(
    ("fault", "flag", "message"),
    [
        ("break-install", "--spot", "No solution found"),
        ("fail-create", "--spot", "create is unavailable"),
        ("fail-ssh", "--retry-seconds=0", "Cannot reach the workers"),
        (None, "--silence-seconds=0", "seems to hang"),
    ],
)
def test_a_run_that_gets_nowhere_leaves_no_slice(cloud, fault, flag, message):
    cloud.trainer("sleep 60")
    if fault:
        cloud.set(fault, 99)
    errors = cloud.run("launch", flag, status=1).stderr
    assert message in errors and BILLING_WARNING not in errors
    assert len(cloud.calls("create")) == 1
    assert not cloud.has_slice


def test_a_failed_request_is_made_again_and_a_failed_release_is_an_error(cloud):
    cloud.set("out-of-stock", 1)
    cloud.trainer('echo 99 >"$CLOUD/fail-delete"')
    errors = cloud.run("launch", "--retry-seconds=0", status=1).stderr
    assert "no capacity" in errors and "The run has finished" in errors and BILLING_WARNING in errors


def test_an_interrupted_launcher_leaves_the_run_and_the_next_attaches(cloud):
    launcher = cloud.running()
    launcher.send_signal(signal.SIGTERM)
    assert BILLING_WARNING in cloud.end(launcher, 130).stderr
    assert cloud.run("status").stdout == "jaxrlhf-demo: ACTIVE (v5litepod-16)\nhost-w-0: running\nhost-w-1: running\n"
    assert cloud.run("logs").stdout == "[host-w-0] step 1\n[host-w-1] step 1\n"

    # None of these may harm the run.
    assert "different command" in cloud.run("launch", "--config.seed=1", status=2).stderr
    assert "exists as a v5litepod-16" in cloud.run("launch", "--accelerator=v4-8", status=2).stderr
    cloud.set("fail-ssh", 2)
    assert BILLING_WARNING in cloud.run("launch", "--retry-seconds=0", status=1).stderr

    launcher = cloud.begin("launch")
    next(line for line in launcher.stderr if "Attaching" in line)
    cloud.set("finish")
    assert "[host-w-1] step 2" in cloud.end(launcher).stderr
    assert cloud.starts() == [1, 1]
    assert not cloud.has_slice


def test_a_launcher_that_goes_offline_warns_and_deletes_nothing(cloud):
    launcher = cloud.running("--retry-seconds=0")
    cloud.set("fail-list", 99)
    cloud.set("fail-ssh", 99)
    errors = cloud.end(launcher, 1).stderr
    assert "Cannot reach Google Cloud" in errors and BILLING_WARNING in errors
    assert not cloud.calls("delete")


def test_a_slice_that_its_user_deletes_is_not_requested_again(cloud):
    launcher = cloud.running()
    cloud.set_state("SUSPENDING", "USER")
    assert "Someone deleted" in cloud.end(launcher, 1).stderr
    assert len(cloud.calls("create")) == 1
    cloud.run("delete")
    assert cloud.run("status").stdout == "jaxrlhf-demo: does not exist\n"
    assert "Nothing was deleted" in cloud.run("delete", status=2).stderr


def test_a_dry_run_makes_no_call_and_prints_those_of_a_real_run(cloud):
    def kinds(calls):
        """In order of first use, without the archive's folder and the log's line numbers."""
        words = ([word.split(" log ")[0].split("/")[-1] for word in call] for call in calls)
        return list(dict.fromkeys(map(tuple, words)))

    printed = cloud.run("launch", "--reserved", "--dry-run").stdout
    for verb in ("status", "logs", "delete"):
        assert cloud.run(verb, "--dry-run").stdout.startswith("gcloud compute tpus")
    assert not cloud.calls()
    cloud.run("launch", "--reserved")
    assert kinds(shlex.split(line)[1:] for line in printed.splitlines()) == kinds(cloud.calls())


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--run-dir=runs/ppo", "must be on gs://"),
        ("--config.run_dir=elsewhere", "as --run-dir only"),
        ("--config=missing.py", "neither a config file"),
        ("--config.data[0].path=setup.cfg", "would not have setup.cfg"),
        ("--accelerator=tpu7x-8", "only through GKE"),
        ("--accelerator=v9-8", "Give --runtime-version"),
        ("--env=KEY=my_secret", "only the name"),
        ("--env=TPU_SKIP_MDS_QUERY", "finding each other"),
        ("--sopt", "unrecognized arguments"),
    ],
)
def test_mistakes_are_refused_before_anything_is_rented(cloud, argument, message):
    errors = cloud.run("launch", argument, status=2).stderr
    assert message in errors and "my_secret" not in errors
    assert not cloud.calls()


def test_a_huge_config_folder_is_refused(cloud):
    with open(cloud.config.with_name("weights"), "wb") as sparse:
        sparse.truncate(2**30 + 1)
    assert "over 1 GiB" in cloud.run("launch", status=2).stderr


def test_a_missing_gcloud_is_named(cloud):
    (cloud.folder / "bin/gcloud").unlink()
    assert "gcloud is not on PATH" in cloud.run("launch", "--config=ppo", status=2).stderr
