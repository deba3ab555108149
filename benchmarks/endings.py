"""End one run again and again, in every way and at random moments, and check what each end lost.

Results go to OUT/endings.jsonl. A second call goes on from there. Linux only.
"""

import argparse
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from dreamer.runs.checkpoints import load_newest
from dreamer.runs.journal import read_segments
from dreamer.runs.metrics import METRICS

PATIENCE, TIMEOUT = 120, 3  # Seconds.
SETTINGS = (
    *("env=gym", "env.id=faulty_train:Faulty-v0", "frames=1e7", "prefill.steps=100"),
    *("train_ratio=8", "replay.capacity=20000", "compile=false", "wandb.mode=disabled"),
    *("log.every_frames=1", "log.report_every_frames=500"),
    *("eval.episodes=0", f"collector.rollout_timeout={TIMEOUT}", "collector.max_failures=2"),
)


def expect(holds: object, claim: str) -> None:
    if not holds:
        raise AssertionError(claim)


def wait_for(condition: Callable[[], object], claim: str) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        expect(time.monotonic() < deadline, claim)
        time.sleep(0.02)


class Job:
    """`python -m dreamer.train ... 2>&1 | tee log`, in a process group of its own."""

    def __init__(self, out: Path, kind: str, dice: random.Random) -> None:
        self.run, self.faults, self.log, self.dice = out / "run", out / "faults", out / "log", dice
        shutil.rmtree(self.faults, ignore_errors=True)
        self.faults.mkdir(parents=True)
        collector = {"hang": "inline", "worker": "process", "suspension": "process"}.get(kind)
        command = [
            *["nohup"] * (kind == "nohup"),
            *(sys.executable, str(Path(__file__).with_name("faulty_train.py")), *SETTINGS),
            f"collector={collector or dice.choice(['inline', 'process'])}",
            f"checkpoint.every_seconds={1000 if kind == 'sigusr1' else dice.choice([0.3, 1000])}",
            f"run_dir={self.run}",
        ]
        self.trainer = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | {"FAULTS": str(self.faults)},
            process_group=0,
        )
        with self.trainer.stdout as output:
            self.tee = subprocess.Popen(
                ["tee", self.log],
                stdin=output,
                stdout=subprocess.DEVNULL,
                process_group=self.trainer.pid,
            )

    def members(self) -> list[psutil.Process]:
        """The living processes that inherited this job's variable."""
        return [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get("FAULTS") == str(self.faults)
        ]

    def logged(self) -> dict[str, float]:
        """The last whole row."""
        with suppress(FileNotFoundError, IndexError), (self.run / METRICS).open("rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - 10_000))
            return json.loads(file.read().split(b"\n")[-2])
        return {"frames": 0, "updates": 0}

    def saved(self) -> dict[str, float]:
        while any(self.run.glob("checkpoints/*[0-9]")):
            with suppress(FileNotFoundError):  # It was pruned meanwhile.
                return load_newest(self.run).content["counters"]
        return {"frames": 0, "updates": 0}

    def goes_on(self, frames: int = 100) -> None:
        target = self.logged()["frames"] + frames
        wait_for(
            lambda: self.trainer.poll() is not None or self.logged()["frames"] > target, "it trains"
        )
        expect(self.trainer.poll() is None, "it goes on")

    def stop(self, number: int = signal.SIGTERM) -> int:
        os.killpg(self.trainer.pid, number)
        return 128 + number

    def arm(self, fault: str) -> int:
        (self.faults / fault).touch()
        return 1


# Each ends a job, or tries its patience and then stops it. Each returns the exit status to expect.


def stop_twice(job: Job) -> int:
    job.trainer.terminate()
    time.sleep(0.05)
    job.trainer.terminate()
    return 128 + signal.SIGTERM


def reader_gone(job: Job) -> int:
    job.tee.kill()
    job.trainer.send_signal(signal.SIGUSR1)  # Makes it print.
    job.goes_on()
    return job.stop()


def nohup(job: Job) -> int:
    job.stop(signal.SIGHUP)
    job.goes_on()
    return job.stop()


def sigusr1(job: Job) -> int:
    frames = job.logged()["frames"]
    job.trainer.send_signal(signal.SIGUSR1)
    wait_for(lambda: job.saved()["frames"] >= frames, "it saves")
    job.goes_on()
    return job.stop()


def suspension(job: Job) -> int:
    members, restarts = job.members(), job.saved().get("restarts", 0)
    for number in (signal.SIGSTOP, signal.SIGCONT):
        for member in members:
            with suppress(psutil.NoSuchProcess):
                member.send_signal(number)
        time.sleep((number == signal.SIGSTOP) * (TIMEOUT + 1))
    job.goes_on()
    status = job.stop()
    job.trainer.wait(PATIENCE)
    expect(job.saved()["restarts"] == restarts, "no worker is taken for hung")
    return status


def report(job: Job) -> int:
    job.arm("report")
    wait_for(lambda: "planted in the report" in job.log.read_text(), "it warns")
    job.goes_on()
    return job.stop()


def hang(job: Job) -> int:
    job.arm("hang")
    time.sleep(0.5)
    job.trainer.terminate()
    return 128 + signal.SIGTERM


def kill(job: Job) -> int:
    job.trainer.kill()
    return -signal.SIGKILL


def damage(job: Job, how: str) -> int:
    """Returns how many rows a resume may lose."""
    (entry,) = load_newest(job.run).content["replay"]
    oldest, cursor = entry["state"]["oldest"], entry["state"]["cursor"]
    if how == "replay_removed":
        shutil.rmtree(job.run / "replay")
        return sum(cursor) - sum(oldest)
    segment = job.dice.choice(entry["rows"] + entry["latents"])
    path = job.run / "replay" / segment["file"]
    if how == "replay_file_deleted":
        path.unlink()
    else:
        data = bytearray(path.read_bytes())
        data[job.dice.randrange(len(data))] ^= 1
        path.write_bytes(data)
    return segment["count"] if segment in entry["rows"] else 0


DAMAGE = ("replay_file_deleted", "replay_file_flipped", "replay_removed")
KINDS: dict[str, Callable[[Job], int]] = {
    "ctrl_c": lambda job: job.stop(signal.SIGINT),
    "sighup": lambda job: job.stop(signal.SIGHUP),
    "update": lambda job: job.arm("update"),
    "logger": lambda job: job.arm("logger"),
    "worker": lambda job: job.arm("worker"),
    **dict.fromkeys(("sigterm", *DAMAGE), Job.stop),
    **{
        end.__name__: end
        for end in (stop_twice, reader_gone, nohup, sigusr1, suspension, report, hang, kill)
    },
}


def resume(job: Job, before: dict[str, Any]) -> None:
    """`before` is the result of the last ending."""
    if not before:
        return job.goes_on(200)
    line = f"Resuming at {before['saved']:,} frames"
    wait_for(
        lambda: (
            job.trainer.poll() is not None or (job.log.exists() and line in job.log.read_text())
        ),
        line,
    )
    job.goes_on(32)
    expect(("Replay lost" in job.log.read_text()) == before["damaged"], "a loss is told")


def check(job: Job, kind: str, before: dict[str, Any]) -> dict[str, Any]:
    resume(job, before)
    time.sleep(job.dice.uniform(0, 1.5))
    floor = job.saved()
    status = KINDS[kind](job)
    wait_for(lambda: job.trainer.poll() is not None, "it exits")
    expect(job.trainer.returncode == status, f"the exit status is {status}")
    wait_for(lambda: not job.members(), "no process is left")
    logged, saved = job.logged(), job.saved()
    least = floor if kind == "kill" else logged
    expect(all(saved[key] >= least[key] for key in ("frames", "updates")), "nothing is lost")
    lost = {"lost_frames": max(0, logged["frames"] - saved["frames"])}
    if kind == "kill" and saved["frames"] == before["saved"]:  # Any damage is still there.
        return before | lost | {"kind": kind}
    (entry,) = load_newest(job.run).content["replay"]
    for _ in read_segments(job.run / "replay", entry):  # Raises unless every file is sound.
        pass
    rows = sum(entry["state"]["cursor"]) - sum(entry["state"]["oldest"])
    expect(rows >= before.get("rows", 0), "replay keeps its sound rows")
    return lost | {
        "saved": saved["frames"],
        "damaged": kind in DAMAGE,
        "rows": rows - (damage(job, kind) if kind in DAMAGE else 0),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--endings", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    out = options.out.absolute()
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Under nohup, every job would inherit that.
    record = out / "endings.jsonl"
    results = list(map(json.loads, record.read_text().splitlines())) if record.exists() else []
    for number in range(len(results), options.endings):
        turn, place = divmod(number, len(KINDS))
        deck = random.Random(f"{options.seed} turn {turn}").sample(sorted(KINDS), len(KINDS))
        kind = deck[place] if number else "sigterm"  # A kill needs a checkpoint to fall back to.
        (out / "log").unlink(missing_ok=True)
        job = Job(out, kind, random.Random(f"{options.seed} {number}"))
        try:
            results.append({"kind": kind} | check(job, kind, results[-1] if results else {}))
        except AssertionError as error:
            sys.exit(f"Ending {number + 1}, {kind}: it is not true that {error}. See {job.log}.")
        finally:
            job.trainer.kill()
        with record.open("a") as file:
            print(json.dumps(results[-1]), file=file)
    print("| Ending | Times | Frames lost |\n|---|---|---|")
    for kind, times in sorted(Counter(result["kind"] for result in results).items()):
        lost = sum(result["lost_frames"] for result in results if result["kind"] == kind)
        print(f"| {kind} | {times} | {lost} |")


if __name__ == "__main__":
    main()
