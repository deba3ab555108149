"""Stores small runs, with what this version makes of them, for later versions to be held to.

PYTHONPATH=CHECKOUT:tests python tests/runs/stored/record.py LABEL [RUN ...]

Add archives when a release is made or the format changes. Never record one again.
"""

import json
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import torch

import dreamer

SMALL = (
    *(f"model.{part}.width=8" for part in ("rssm", "vector", "reward", "continuation", "critic")),
    *("model.actor.width=8", "model.rssm.recurrent=8", "model.rssm.variables=4"),
    *("model.image.channels=2", "learner.optimiser.warmup=0"),
    *("learner.batch_size=4", "learner.length=4", "learner.horizon=3"),
    *(f"learner.optimiser.{part}_lr=0.01" for part in ("model", "actor", "critic")),
    *("train_ratio=8", "prefill.steps=16", "prefill.updates=null", "collector.envs=2"),
    *("collector=inline", "eval.episodes=0", "eval.max_steps=20", "log.report_every_frames=0"),
    *("compile=false", "precision=float32", "device=cpu", "threads=1", "wandb.mode=disabled"),
)
RUNS = {
    "fast_state": ("env=cartpole", "frames=96"),
    "fast_pixels": ("env=gym", "env.id=toy_envs:Slider-v0", "env.obs=pixels", "frames=32"),
    "v3": ("env=gym", "env.id=toy_envs:Slider-v0", "recipe=v3", "frames=48"),
    "v1": ("env=cartpole", "recipe=v1", "frames=96"),
    "best": ("env=cartpole", "frames=96", "eval.episodes=2", "eval.every_frames=32"),
    "logged": ("env=cartpole", "data.path=episodes", "data.updates=6", "frames=96"),
    "passed": ("frames=48",),
}
RUNS["edges"] = (*RUNS["fast_pixels"], "model.image.edges=true")  # Up to format 2.
# Given to `python -c`, so that the pickle names no file.
PASSING = """
import sys, gymnasium, numpy, yaml, dreamer

class Drift(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-9, 9, (1,))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.steps = self.np_random.uniform(-1, 1, 1).astype(numpy.float32), 0
        return self.x, {}

    def step(self, action):
        self.x, self.steps = self.x + action / 2, self.steps + 1
        return self.x, -abs(float(self.x[0])), False, self.steps == 10, {}

pairs = (word.split("=") for word in sys.argv[1:])
dreamer.fit(Drift, settings={key: yaml.safe_load(value) for key, value in pairs})
"""


def observations(spaces):
    """Five steps of made-up values, for a checkpoint's `spaces` as JSON."""
    generator = np.random.default_rng(0)
    for _ in range(5):
        values = {
            "".join(f["path"]): (
                generator.random(f["shape"]) * (255 if f["dtype"] == "uint8" else 2)
            ).astype(f["dtype"])
            for f in spaces["observations"]
        }
        yield values.get("", values)


def predicted_rewards(run_dir):
    """For the policy's own actions. rewards.json has those of 1771f37, for the runs up to it."""
    from dreamer.runs.checkpoints import load_newest

    seen = list(observations(load_newest(run_dir).content["spaces"]))
    policy, model = dreamer.load_policy(run_dir), dreamer.load_world_model(run_dir)
    actions = [policy(each) for each in seen]
    return model.imagine(model.observe(seen[:3], actions[:2]), actions[2:]).rewards.tolist()


def next_update(learner, rows):
    """How far an update moves each tensor, in rising order, so that their names do not matter."""
    before = [tensor.clone() for tensor in learner.agent.parameters()]
    window = learner.config.window
    learner.update(
        {key: column[: 4 * window].unflatten(0, (4, window)) for key, column in rows.items()},
        learner.noise(1000),
    )
    pairs = zip(before, learner.agent.parameters(), strict=True)
    return sorted((new.detach() - old).norm().item() for old, new in pairs)


def stored_rows(run_dir):
    from safetensors.torch import load_file

    files = [load_file(path) for path in run_dir.glob("replay/*")]
    files.sort(key=lambda columns: len(columns["serial"]))  # Of two buffers, the larger.
    rows = {key: column for columns in files for key, column in columns.items()}
    return {key: rows[key] for key in rows if key not in ("stream", "serial", "held_out")}


def record(folder, name):
    from dreamer.learning import learner
    from dreamer.runs.checkpoints import load_newest

    def python(*words, run_dir=name):
        words = [sys.executable, *words, f"run_dir={run_dir}"]
        return subprocess.check_output(words, cwd=folder, text=True)

    def actions(checkpoint):
        policy = dreamer.load_policy(run_dir, checkpoint)
        return [policy(seen).tolist() for seen in observations(saved.content["spaces"])]

    train, evaluate = ("-m", "dreamer.train"), ("-m", "dreamer.evaluate", "video=false")
    overrides, run_dir = [*SMALL, *RUNS[name]], folder / name
    if name == "logged":
        python(*train, *SMALL, *RUNS["fast_state"], run_dir="teacher")
        python(*evaluate, "episodes=4", "save_episodes=episodes", run_dir="teacher")
    python(*(("-c", PASSING) if name == "passed" else train), *overrides)
    played = python(*evaluate, "episodes=1").splitlines()[-1]
    saved = load_newest(run_dir)
    config, placement = saved.config, learner.Placement(torch.device("cpu"))
    restored = learner.Learner(config.model, config.learner, saved.spaces, placement)
    restored.load_state_dict(saved.tensors())
    expected = {
        "overrides": overrides,
        "python": sys.version_info[:2],  # A pickle of code opens only there.
        "actions": actions("latest"),
        "best_actions": actions("best") if name == "best" else None,
        "rewards": predicted_rewards(run_dir),
        "returns": json.loads(played)["returns"],
        "next_update": next_update(restored, stored_rows(run_dir)),
    }
    (run_dir / "expected.json").write_text(json.dumps(expected))
    return run_dir


def anonymous(entry):
    return entry.replace(uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    label, *names = sys.argv[1:]
    for name in names or RUNS:
        archive = Path(__file__).with_name(f"{label}-{name}.tar.xz")
        with tempfile.TemporaryDirectory() as folder, tarfile.open(archive, "x:xz") as tar:
            tar.add(record(Path(folder), name), ".", filter=anonymous)
