import json
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml

TPU = Path(__file__).parents[1] / "tpu"
AWKWARD = ["grpo", "--workdir=gs://b/a run", '--config.data.system_prompt=It\'s "$HOME" & `x`; $(y) \\ é\n*', ""]
# Stands in for pip and uv. The command that it "installs" notes its arguments, and ends as FAKE_CLOUD/next says.
PYTHON = """#!/bin/sh
mkdir -p .venv/bin
cat >.venv/bin/jaxrl-llm <<'END'
#!/bin/bash
printf '%s\\0' "$@" >"$HOME/arguments"
trap 'echo Stopped after step 1; exit 0' TERM
touch "$HOME/ready"
[[ ! -f $FAKE_CLOUD/next ]] || source "$FAKE_CLOUD/next"
END
chmod +x .venv/bin/jaxrl-llm
"""
NOTING = """#!/bin/sh
echo "${0##*/} $*" >>"$FAKE_CLOUD/noted"
"""


class Cloud:
    def __init__(self, folder):
        self.folder, self.host = folder, folder / "hosts" / "rl"
        gcloud = f'#!/bin/sh\nexec {shlex.join([sys.executable, str(Path(__file__).with_name("fake_gcloud.py"))])} "$@"'
        for name, text in dict(gcloud=gcloud, python3=PYTHON, sudo=NOTING, loginctl=NOTING).items():
            (folder / name).write_text(text)
            (folder / name).chmod(0o755)
        self.environment = dict(PATH=f"{folder}:{os.environ['PATH']}", FAKE_CLOUD=str(folder), TPU_POLL_SECONDS="0.05")
        self.environment |= dict(TPU_NAME="rl", TPU_ZONE="zone-a", TPU_TYPE="v5e-16")

    def __call__(self, script, *arguments, status=0):
        done = subprocess.run(
            [TPU / script, *arguments], env=self.environment, capture_output=True, text=True, timeout=60
        )
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr

    def calls(self, *words):
        path = self.folder / "calls.jsonl"
        return (
            [c for c in map(json.loads, path.read_text().splitlines()) if set(words) <= set(c)] if path.exists() else []
        )

    def wait_for(self, path):
        deadline = time.monotonic() + 20
        while not path.exists():
            assert time.monotonic() < deadline
            time.sleep(0.02)


@pytest.fixture
def cloud(tmp_path):
    return Cloud(tmp_path)


def test_arguments_reach_every_slice_unchanged_and_the_token_is_in_no_command(cloud):
    (cloud.folder / "token").write_text("secret")
    cloud("create.sh", "--slices=2", "--spot", "--project", "p")
    cloud("setup.sh", "--slices", "2", "--token-file", cloud.folder / "token")
    cloud("launch.sh", "--slices", "2", "--", *AWKWARD)
    assert cloud.calls("create")[0][4:] == [
        *("rl", "--accelerator-type=v5litepod-16", "--runtime-version=v2-alpha-tpuv5-lite"),
        *("--node-count=2", "--node-prefix=rl", "--spot", "--zone=zone-a", "--project=p"),
    ]
    for host in (cloud.folder / "hosts" / "rl-0", cloud.folder / "hosts" / "rl-1"):
        cloud.wait_for(host / "ready")
        assert (host / "arguments").read_text().split("\0")[:-1] == ["train", *AWKWARD, "--distributed"]
        assert (host / ".cache" / "huggingface" / "token").read_text() == "secret"
    assert "secret" not in str(cloud.calls())


def test_resume_leaves_a_live_run_alone_restarts_a_stopped_one_and_replaces_preempted_machines(cloud):
    (cloud.folder / "next").write_text("for _ in {1..300}; do sleep 0.1; done")
    cloud("resume.sh", "--", *AWKWARD)
    cloud.wait_for(cloud.host / "ready")
    assert "is going" in cloud("resume.sh", "--", *AWKWARD)
    assert "is going" in cloud("launch.sh", "--", *AWKWARD, status=2)

    cloud("stop.sh")
    (cloud.folder / "next").unlink()
    (cloud.host / "ready").unlink()
    assert "is finished" in cloud("resume.sh", "--watch", "--", *AWKWARD)
    assert (cloud.host / "ready").exists(), "a stopped run is not a finished one"
    assert (len(cloud.calls("create")), len(cloud.calls("delete"))) == (1, 0)

    (cloud.folder / "state").write_text("rl\tSUSPENDED")
    assert "is finished" in cloud("resume.sh", "--watch", "--", *AWKWARD)
    assert (len(cloud.calls("create")), len(cloud.calls("delete"))) == (2, 1)
    cloud("delete.sh")
    assert not (cloud.folder / "state").exists()


@pytest.mark.parametrize(("code", "message"), [(2, "a mistake"), (1, "three times")])
def test_resume_gives_up_on_a_run_that_cannot_work(cloud, code, message):
    (cloud.folder / "next").write_text(f"exit {code}")
    assert message in cloud("resume.sh", "--watch", "--", *AWKWARD, status=2)


def test_an_outage_of_the_hub_is_no_mistake(cloud):
    (cloud.folder / "next").write_text(
        'echo x >>"$FAKE_CLOUD/tries"; (($(wc -l <"$FAKE_CLOUD/tries") > 4)) && exit\n'
        'echo "error: The model could not be fetched. This may pass, so try again."; exit 2'
    )
    assert "is finished" in cloud("resume.sh", "--watch", "--", *AWKWARD)


def test_the_key_is_in_an_agent_for_copying_and_a_model_goes_where_there_is_room(cloud):
    (cloud.folder / ".ssh").mkdir()
    (cloud.folder / ".ssh" / "google_compute_engine").touch()
    programs = {
        "ssh-agent": '#!/bin/sh\nsleep 60 >/dev/null 2>&1 &\necho "SSH_AGENT_PID=$!"',
        "ssh-add": NOTING + '[ "$1" != -T ]',
        "df": '#!/bin/sh\n[ "$2" = /dev/shm ] && echo 200 || echo 90',
    }
    for name, text in programs.items():
        (cloud.folder / name).write_text(text)
        (cloud.folder / name).chmod(0o755)
    (cloud.folder / "next").write_text('echo "$HF_HUB_CACHE" >"$HOME/hub"')
    cloud.environment["HOME"] = str(cloud.folder)
    cloud("resume.sh", "--watch", "--", *AWKWARD)
    assert f"ssh-add -q {cloud.folder}/.ssh/google_compute_engine" in (cloud.folder / "noted").read_text()
    assert (cloud.host / "hub").read_text() == "/dev/shm/huggingface\n"


@pytest.mark.parametrize("script", ["create", "setup", "launch", "logs", "stop", "resume", "delete"])
def test_a_dry_run_prints_commands_and_calls_nothing(cloud, script):
    assert "gcloud compute tpus" in cloud(f"{script}.sh", "--dry-run", "--", *AWKWARD)
    assert cloud.calls() == []


def test_a_printed_command_can_be_pasted(cloud):
    remote = next(word for word in shlex.split(cloud("launch.sh", "--dry-run", "--", *AWKWARD)) if "--command" in word)
    assert shlex.split(remote)[3:] == AWKWARD


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["create.sh", "--type=v9-8"], "Unknown --type"),
        (["create.sh", "--zone="], "Give --zone"),
        (["launch.sh", "grpo"], "go after '--'"),
        (["resume.sh", "--", "grpo", "--workdir=runs/a"], "gs://"),
    ],
)
def test_mistakes_are_refused_before_any_call(cloud, arguments, message):
    assert message in cloud(*arguments, status=2)
    assert cloud.calls() == []


def test_the_jobset_has_a_pod_for_each_host_and_the_arguments_unchanged(cloud):
    (cloud.folder / "python3").unlink()
    options = ["--dry-run", "--image=registry/rl:1", "--type=v5p-64", "--topology=2x4x4", "--slices=3"]
    (job,) = yaml.safe_load(cloud("gke.sh", *options, "--", *AWKWARD))["spec"]["replicatedJobs"]
    pod = job["template"]["spec"]["template"]["spec"]
    assert (job["replicas"], job["template"]["spec"]["parallelism"]) == (3, 8)
    assert (pod["hostNetwork"], pod["serviceAccountName"]) == (False, "default"), "Workload Identity must apply"
    assert sorted(pod["nodeSelector"].values()) == ["2x4x4", "tpu-v5p-slice"]
    assert pod["containers"][0]["args"] == ["train", *(word.replace("$", "$$") for word in AWKWARD), "--distributed"]
