"""Time updates, sampling and collection on the CPU, as ratios within one run.

Run it on a quiet machine. TorchRL is timed too if it is installed.
"""

import argparse
import importlib.util
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from tensordict import TensorDict
from torch.utils.flop_counter import FlopCounterMode
from updates import WALKER, make_learner, median_seconds, random_batch

from dreamer.collection.stepper import Stepper
from dreamer.envs.opening import make_environment
from dreamer.kernels.execution import Fused
from dreamer.kernels.fusion.build import kernels
from dreamer.learning.learner import Learner
from dreamer.records import allocate, row_layout
from dreamer.replay.budget import plan_replay
from dreamer.replay.buffer import ReplayBuffer
from dreamer.replay.storage import Storage
from dreamer.spaces import Field, Spaces
from dreamer.system.devices import Placement, available_cores, choose_placement, configure_process
from dreamer.training.run_settings import load_config

CPU = torch.device("cpu")
HAS_TORCHRL = importlib.util.find_spec("torchrl") is not None


def updating(learner: Learner) -> Callable[[], object]:
    batch = random_batch(learner)
    return lambda: learner.update(batch, learner.noise(0))


def time_updates(recipe: str, threads: int) -> None:
    configure_process(threads)
    matrix = torch.randn(1024, 1024)
    plain, fused = (make_learner(recipe, Placement(CPU)) for _ in range(2))
    fused.execute_with(Fused(threads))
    with FlopCounterMode(display=False) as counter:
        plain.backward(random_batch(plain), plain.noise(0))
    flops = counter.get_total_flops()
    *times, matmul = median_seconds(updating(plain), updating(fused), lambda: matrix @ matrix)
    rate = 2 * len(matrix) ** 3 / matmul
    print(f"{recipe}: {flops / 1e9:.2f} GFLOP; threads {threads}; matmul {rate / 1e9:.0f} GFLOP/s")
    for name, seconds in zip(("plain", "fused"), times, strict=True):
        print(f"  {name} {seconds * 1e3:7.1f} ms, {flops / seconds / rate:.2f} of the matmul rate")


def measure_idleness(seconds: float = 5) -> None:
    configure_process(1)
    learner = make_learner("fast", choose_placement("cpu", "auto"))
    learner.execute_with(Fused(2))
    median_seconds(update := updating(learner), budget=0.5)
    idle, start = kernels().idle_seconds(), time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        update()
    share = (kernels().idle_seconds() - idle) / elapsed
    print(f"fast, on two threads: one waits for the other {share:.1%} of the time")


def time_scaling() -> None:
    configure_process(1)
    learner = make_learner("fast", Placement(CPU))
    for key in ("batch_size", "length"):
        larger = make_learner("fast", Placement(CPU), **{key: 10 * getattr(learner.config, key)})
        base, seconds = median_seconds(updating(learner), updating(larger))
        print(f"fast update, plain, at 10 times the {key}: {seconds / base:.1f} times as long")


def sample_between_writes(write: Callable[[], object], sample: Callable[[], object]) -> float:
    times = []
    for _ in range(100):
        write()
        start = time.perf_counter()
        sample()
        times.append(time.perf_counter() - start)
    return float(np.median(times))


def time_sampling(rows: int) -> None:
    configure_process(1)
    layout = row_layout(WALKER, load_config().model.rssm)
    del layout["h"], layout["z"]
    ours, chunk = ReplayBuffer(Storage(layout, 16, rows // 16), 64), allocate(layout, (250, 16))
    for _ in range(rows // chunk.numel()):
        ours.append(0, chunk)
    seconds = sample_between_writes(lambda: ours.append(0, chunk[:1]), lambda: ours.sample(16))
    line = f"16x64 sample from {rows:,} rows: {seconds * 1e3:.3f} ms"
    if HAS_TORCHRL:
        from torchrl import data

        sampler = data.SliceSampler(slice_len=64, end_key="is_last")
        theirs = data.ReplayBuffer(
            storage=data.LazyTensorStorage(rows), sampler=sampler, batch_size=16 * 64
        )
        flat: TensorDict = allocate(layout, (4000,))
        flat["is_last"][499::500] = True
        for _ in range(rows // len(flat)):
            theirs.extend(flat)
        peer = sample_between_writes(lambda: theirs.extend(flat[:500]), theirs.sample)
        line += f"; TorchRL {peer * 1e3:.2f} ms, {peer / seconds:.0f} times as long"
    print(line)


def measure_pixel_buffer(rows: int = 100_000) -> None:
    frame = Field(("image",), "image", (64, 64, 3), "uint8")
    config = load_config([f"replay.capacity={rows}", "frames=1e6"])
    plan, process = plan_replay(config, Spaces((frame,), WALKER.actions), 1, 0), psutil.Process()
    chunk, before = allocate(plan.layout, (10, config.collector.envs)), process.memory_info().rss
    buffer = ReplayBuffer(plan.allocate(Path()), config.learner.window)
    for _ in range(2 * rows // chunk.numel()):
        buffer.append(0, chunk)
    ratio = (process.memory_info().rss - before) / (rows * frame.size)
    print(f"a full buffer of {len(buffer):,} pixel rows takes {ratio:.3f} times its frames' bytes")


def bare_walker() -> Any:
    from dm_control import suite  # After our own environment has chosen the GL backend.

    return suite.load("walker", "walk")


def time_collection(envs: int, repeat: int) -> None:
    configure_process(1)
    config = load_config(["env=walker", f"env.action_repeat={repeat}"])
    spaces = make_environment(config.env, 0).spaces
    stepper, bare = Stepper(config, spaces, envs, 0, CPU), bare_walker()
    slot = allocate(row_layout(spaces, config.model.rssm), (50, envs))
    actions = np.random.default_rng(0).uniform(-1, 1, (50 * envs, 6))

    def bare_loop() -> None:
        for action in actions.repeat(config.env.action_repeat, 0):
            bare.step(action)

    base, *filling = median_seconds(
        bare_loop, lambda: stepper.fill(slot, "random"), lambda: stepper.fill(slot, "explore")
    )
    blind, real = (base / seconds for seconds in filling)
    frame = base / len(actions) / config.env.action_repeat
    print(
        f"collecting {envs} walkers, action repeat {repeat}: {blind:.2f} of a bare loop "
        f"({frame * 1e3:.3f} ms a frame) at random, {real:.2f} with the policy"
    )


def time_collections() -> None:
    for envs, repeat in ((4, 2), (16, 2), (16, 1), (1, 1)):
        time_collection(envs, repeat)
    if HAS_TORCHRL:
        time_torchrl_collection()


def time_torchrl_collection(frames: int = 500) -> None:
    from torchrl.collectors import Collector
    from torchrl.envs import DMControlEnv

    env = DMControlEnv("walker", "walk")
    batches = iter(Collector(env, None, frames_per_batch=frames, total_frames=-1))
    bare = bare_walker()
    actions = np.random.default_rng(0).uniform(-1, 1, (frames, 6))
    base, seconds = median_seconds(
        lambda: [bare.step(action) for action in actions], lambda: next(batches)
    )
    print(f"TorchRL collecting 1 walker without action repeat: {base / seconds:.2f} of a bare loop")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", default=["fast", "v3", "scaling", "sampling", "pixels", "collection"]
    )
    options = parser.parse_args()
    parts: dict[str, Callable[[], object]] = {
        "fast": lambda: [time_updates(recipe, 1) for recipe in ("fast", "fast pixels")],
        "v3": lambda: time_updates("v3 1m", available_cores()),
        "large": lambda: [time_updates(x, available_cores()) for x in ("fast 1m", "v3 12m")],
        "idle": measure_idleness,
        "scaling": time_scaling,
        "pixels": measure_pixel_buffer,
        "sampling": lambda: [time_sampling(rows) for rows in (100_000, 1_000_000, 5_000_000)],
        "collection": time_collections,
    }
    for part in options.parts:
        parts[part]()


if __name__ == "__main__":
    main()
