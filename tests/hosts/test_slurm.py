import os
import subprocess

import pytest

from tests.hosts.jobs import FORKED, MODULE, ROOT, free_port, summary, torchrun

STAND_INS = {
    "scontrol": '[ "$*" = "show hostnames node[1-2]" ] && printf "127.0.0.1\\nsecond\\n"',
    "srun": 'printf "%s\\n" "$FEDRT_SECRET" "$@"',
}


def submit(host, *words, stand_ins=STAND_INS, **variables):
    """The secret and the arguments that the script gives to torchrun on each node."""
    (host / "bin").mkdir(exist_ok=True)
    for name, body in stand_ins.items():
        (host / "bin" / name).write_text(f"#!/bin/sh\n{body}\n")
        (host / "bin" / name).chmod(0o755)
    environment = {
        "PATH": f"{host / 'bin'}:{os.environ['PATH']}",
        "SLURM_JOB_ID": "77",
        "SLURM_JOB_NODELIST": "node[1-2]",
        "SLURM_JOB_NUM_NODES": "2",
        "SLURM_CPUS_PER_TASK": "1",
        "RANKS_PER_NODE": "1",
        "PORT": str(free_port()),
        **variables,
    }
    script = ["bash", ROOT / "examples" / "slurm.sh", *words]
    secret, *command = subprocess.check_output(
        script, cwd=host, env=environment, text=True
    ).splitlines()
    return secret, command[command.index("torchrun") + 1 :]


def test_the_script_starts_one_job_on_all_nodes_and_resumes_when_requeued(launch, host, unbroken):
    secret, arguments = submit(host, "job.toml")
    assert len(secret) == 64
    at = arguments.index("-m")
    assert arguments[at : at + 2] == MODULE
    arguments[at : at + 2] = ["--local-addr=127.0.0.1", *FORKED]
    nodes = [launch(torchrun(*arguments), host, {"FEDRT_SECRET": secret}) for _ in range(2)]
    assert [node.wait() for node in nodes] == [0, 0]
    assert summary(host / "runs" / "slurm-77")["state_sha256"] == unbroken

    again, arguments = submit(host, "job.toml")
    assert again != secret
    assert arguments[-2:] == ["resume", "runs/slurm-77"]


def test_a_requeued_job_needs_its_folder_and_keeps_its_log(host):
    assert "#SBATCH --open-mode=append" in (ROOT / "examples" / "slurm.sh").read_text()
    with pytest.raises(subprocess.CalledProcessError):
        submit(host, "job.toml", SLURM_RESTART_COUNT="1")
    # A first attempt that was cut off before it wrote anything.
    first = submit(host, "job.toml")[1]
    assert submit(host, "job.toml", SLURM_RESTART_COUNT="1")[1][-3:] == first[-3:]


def test_the_warning_before_the_time_limit_requeues_the_job(host):
    stand_ins = {
        "scontrol": 'echo "$@" | tee -a calls',
        "srun": "kill -USR1 $PPID; until grep -q requeue calls; do sleep 0.1; done",
    }
    with pytest.raises(subprocess.CalledProcessError):
        submit(host, "job.toml", stand_ins=stand_ins)
    assert (host / "calls").read_text().splitlines()[-1] == "requeue 77"
