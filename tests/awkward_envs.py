"""Gymnasium environments with the habits of real simulators, and with common mistakes."""

import argparse
import fcntl
import functools
import multiprocessing
import os
import random
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from toy_envs import Counter


class Registered(Counter):
    def __init_subclass__(cls):
        gym.register(f"{cls.__name__}-v0", cls)


def note(path, word):
    with open(path, "a") as file:
        print(word, file=file)


def ramp(shape, low, high, dtype=np.float32):
    return np.linspace(low, high, np.prod(shape)).reshape(shape).astype(dtype)


def with_sky(depth):
    depth[:4] = np.inf
    return depth


RGBD = np.broadcast_to(np.float32([255, 255, 255, 5]), (64, 64, 4))
COLUMNS = np.broadcast_to(np.float32(10.0 ** (np.arange(16) % 7)), (16, 16))
# The space, and the observation at step t.
ARRAYS = {
    "table": (spaces.Box(-np.inf, np.inf, (20, 16)), lambda t: ramp((20, 16), 0, 9e3) + t),
    "prices": (spaces.Box(0, np.inf, (16, 16)), lambda t: ramp((16, 16), 10, 9e3) + t),
    "columns": (spaces.Box(0 * COLUMNS, COLUMNS), lambda t: COLUMNS * (t % 2)),
    "codes": (spaces.Box(0, 255, (12, 12), np.uint8), lambda t: ramp((12, 12), 0, 2 + t % 2, "u1")),
    "dark": (spaces.Box(0, 255, (64, 64, 3), np.uint8), lambda t: ramp((64, 64, 3), 0, 3, "u1")),
    "unit": (spaces.Box(0, 255, (3, 32, 32)), lambda t: ramp((3, 32, 32), 0, 1)),
    "signed": (spaces.Box(-np.inf, np.inf, (64, 64, 3)), lambda t: ramp((64, 64, 3), -1, 1)),
    "depth": (spaces.Box(0, np.inf, (32, 32)), lambda t: with_sky(ramp((32, 32), 0, t % 2 + 0.5))),
    "rgbd": (spaces.Box(0 * RGBD, RGBD), lambda t: RGBD * np.float32([0, 0.2, 1, 0.6])),
    "glare": (spaces.Box(0, 1, (64, 64, 3)), lambda t: ramp((64, 64, 3), 0, 1 + (t > 5))),
}


class Array(Registered):
    def __init__(self, kind):
        super().__init__(length=30)
        self.observation_space, self.show = ARRAYS[kind]

    def reset(self, **arguments):
        return self.show(super().reset(**arguments)[0][1]), {}

    def step(self, action):
        observation, *rest = super().step(action)
        return self.show(observation[1]), *rest


class Crashing(Registered):
    """Its third step costs 100, and ends the episode with a broken observation."""

    def __init__(self, leaves, terminates=True):
        super().__init__(length=3, terminates=terminates)
        self.leaves = {"a_nan": np.float32([1, np.nan, 1]), "nothing": None}[leaves]

    def step(self, action):
        observation, reward, *ends, info = super().step(action)
        return (self.leaves, -100, *ends, info) if any(ends) else (observation, reward, *ends, info)


class Simulator(Registered):
    """`shares` its state, or a lock, with other instances. `folder` stands for the machine."""

    state = np.zeros(3, np.float32)
    in_use = False
    clock = 0

    def __init__(self, shares, folder="."):
        super().__init__()
        self.shares = shares
        if shares == "memory":
            self.observation = Simulator.state
        elif shares == "server":
            self.observation = np.memmap(Path(folder, "state"), np.float32, "w+", shape=3)
        elif shares == "licence":
            self.lock = Path(folder, "lock").open("w")  # noqa: SIM115
            fcntl.flock(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        elif shares == "screen":  # Which any instance's `close` turns off.
            Simulator.in_use = True
        elif shares in ("handle", "fragile_handle"):
            if Simulator.in_use and shares == "fragile_handle":
                os._exit(3)
            assert not Simulator.in_use
            Simulator.in_use = True

    def reset(self, **arguments):
        super().reset(**arguments)
        if self.shares == "generators":
            self.observation[0] = np.random.randint(2**11) * 2**11 + random.randrange(2**11)
        elif self.shares == "no_seed":
            self.observation[0] = int.from_bytes(os.urandom(2))
        elif self.shares == "screen":
            self.observation[0] *= Simulator.in_use
        return self.observation, {}

    def step(self, action):
        Simulator.clock += self.shares == "unseen_clock"
        return super().step(action)

    def close(self):
        if self.shares == "licence":
            self.lock.close()
        elif self.shares == "screen":
            Simulator.in_use = False


class Hardware(Registered):
    """Notes each opening, command and finished closing in the file `log`."""

    opened = 0

    def __init__(self, log, closing="ok", most=99, **kwargs):
        super().__init__(**kwargs)
        Hardware.opened += 1
        assert Hardware.opened <= most
        self.log, self.closing = log, closing
        note(log, "open")

    def step(self, action):
        note(self.log, "command")
        return super().step(action)

    def close(self):
        note(self.log, "closing")
        assert self.closing != "raises"
        time.sleep({"ok": 0, "slow": 1.1, "hangs": 600}[self.closing])
        note(self.log, "closed")


class Script(Registered):
    """Written as a program: it reads the command line, forks, and waits for a key."""

    def __init__(self, required=False):
        super().__init__()
        parser = argparse.ArgumentParser()
        parser.add_argument("--port", required=required)
        parser.parse_args()
        for _ in range(10):
            helper = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
            helper.start()
            helper.terminate()
            helper.join()

    def reset(self, *, seed=None, options=None):
        assert seed is None or seed < 2**31
        input()
        return super().reset(seed=seed)


class Rules(Registered):
    """Only choices of the step's parity are legal, and it says so in the place named `told`."""

    action_space = spaces.Tuple([spaces.Discrete(4), spaces.Box(-1, 1, (1,)), spaces.Discrete(2)])

    def __init__(self, told):
        super().__init__()
        self.told = told
        if told == "observation":
            keys = {"action_mask": spaces.MultiBinary(6), "state": Counter.observation_space}
            self.observation_space = spaces.Dict(keys)
        if told == "method":
            self.action_masks = self.legal

    def legal(self):
        return np.int8(np.arange(6) % 2 == self.observation[1] % 2)

    def reset(self, **arguments):
        return self.tell(super().reset(**arguments)[0])

    def step(self, action):
        assert type(action) is tuple
        if not (self.legal()[action[0]] and self.legal()[4 + action[2]]):
            raise SystemExit("an illegal action")  # Louder than an exception.
        self.action_space = Counter.action_space
        observation, *outcome, _ = super().step(action[1])
        del self.action_space
        observation, info = self.tell(observation)
        return observation, *outcome, info

    def tell(self, state):
        if self.told == "observation":
            return {"action_mask": self.legal(), "state": state}, {}
        parts = (self.legal()[:4], None, self.legal()[4:])
        infos = {"info": {"action_mask": self.legal()}, "parts": {"action_mask": parts}}
        return state, (infos | {"own_key": {"legal": self.legal()}}).get(self.told, {})


class Painter(Registered):
    """Takes no render_mode, and draws a red frame with alpha that grows, or crashes trying."""

    def __init__(self, crashes=False):
        super().__init__()
        self.crashes = crashes

    def render(self):
        if self.crashes:
            os._exit(3)
        return np.tile(np.uint8([255, 0, 0, 255]), (31 + int(self.observation[1]), 40, 1))


class Mistaken(Registered):
    def __init__(self, mistake):
        super().__init__()
        self.mistake = mistake
        if mistake == "constructor":
            len(5)
        if mistake == "import":
            import a_missing_simulator  # noqa: F401
        if mistake == "signature":
            self.reset = Old().reset
        if mistake in ("no_spaces", "late_spaces"):
            self.observation_space = None
        if mistake == "text":
            self.observation_space = spaces.Text(5)

    def reset(self, **arguments):
        if self.mistake == "late_spaces":
            self.observation_space = Counter.observation_space
        observation, info = super().reset(**arguments)
        return observation[:2] if self.mistake == "bare_reset" else (observation, info)

    def step(self, action):
        if self.mistake == "tensor_action":
            action.unsqueeze(0)
        observation, reward, terminated, truncated, info = super().step(action)
        if self.mistake == "four_values":
            return observation, reward, terminated, info
        if self.mistake == "batch":
            terminated = truncated = np.zeros(5, bool)
        reward = [reward, 0] if self.mistake == "two_rewards" else reward
        return observation, reward, terminated, truncated, info


class Old:
    def reset(self):
        pass


def counters(num_envs, mode, stated=None, careless=False, bonus=0, **kwargs):
    """Copy i has episodes of i + 1 steps, which terminate if i is odd."""

    def make(index):
        env = Counter(length=index + 1, terminates=index % 2 == 1, **kwargs)
        return env if careless else gym.wrappers.TransformObservation(env, np.copy, None)

    makers = [functools.partial(make, index) for index in range(num_envs)]
    batch = SyncVectorEnv(makers, copy=False, autoreset_mode=AutoresetMode[mode])
    batch.metadata = {"autoreset_mode": AutoresetMode[stated or mode]}
    return gym.wrappers.vector.TransformReward(batch, lambda r: r + bonus) if bonus else batch


def rules(told, num_envs=2):
    return SyncVectorEnv([lambda: Rules(told)] * num_envs, autoreset_mode=AutoresetMode.SAME_STEP)


gym.register("Counters-v0", vector_entry_point=counters)
gym.register("TwoRules-v0", rules)
gym.register("Limited-v0", Mistaken, max_episode_steps=5)
