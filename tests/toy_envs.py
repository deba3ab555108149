"""Gymnasium environments with known contents and planted faults."""

import os
import signal
import subprocess
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Counter(gym.Env):
    """Observes (episode tag, step, last action), so that any torn or joined row shows.

    `fault` strikes at step `at` of an episode: always, or only the first `times` times, counted
    across processes in the folder `once_in`.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (3,))
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(
        self, length=10, terminates=False, fault=None, at=5, once_in=None, times=1, delay=0
    ):
        self.length, self.terminates, self.delay = length, terminates, delay
        self.fault, self.at, self.once_in, self.times = fault, at, once_in, times
        self.observation = np.zeros(3, np.float32)  # Reused on purpose.

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation[:] = self.np_random.integers(2**23), 0, 0
        return self.observation, {}

    def step(self, action):
        if not self.action_space.contains(action):
            os._exit(99)  # Louder than an exception, which would be survived.
        if self.delay:
            time.sleep(self.delay)
        self.observation[1:] = self.observation[1] + 1, action[0]
        step = reward = float(self.observation[1])
        if self.fault and step == self.at and self._strikes():
            if self.fault == "raise":
                raise RuntimeError("the planted fault")
            if self.fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if self.fault == "hang":
                time.sleep(600)
            if self.fault == "hang_in_native_code":  # Python runs no signal handler meanwhile.
                os.system("echo stalled; sleep 600")
            if self.fault == "daemon":  # In a session of its own, and soon an orphan.
                script = f"sleep 600 & echo $! >{self.once_in}/daemon"
                subprocess.run(["sh", "-c", script], env={}, start_new_session=True, check=True)
            if self.fault == "nan_observation":
                self.observation[2] = np.nan
            reward = np.inf if self.fault == "inf_reward" else reward
        ends = step == self.length
        return self.observation, reward, ends and self.terminates, ends, {}

    def _strikes(self):
        if self.once_in is None:
            return True
        for count in range(self.times):
            try:
                Path(self.once_in, f"struck{count}").touch(exist_ok=False)
                return True
            except FileExistsError:
                continue
        return False


class Zoo(gym.Env):
    """Every supported space at once, under awkward names."""

    observation_space = spaces.Dict(
        {
            "reward": spaces.Box(-1e4, 1e4, (2, 3), np.float64),
            "state": spaces.Box(0, 9, (), np.int16),
            "a.b c": spaces.Discrete(3, start=-1),
            "nest": spaces.Tuple([spaces.MultiBinary(4), spaces.MultiDiscrete([[2, 3], [4, 5]])]),
            "cameras": spaces.Dict(
                {
                    "first": spaces.Box(0, 255, (3, 48, 80), np.uint8),
                    "grey": spaces.Box(0, 255, (64, 64), np.uint8),
                    "depth": spaces.Box(0, np.inf, (20, 30, 1), np.float32),
                }
            ),
        }
    )
    action_space = spaces.Dict(
        {
            "push": spaces.Box(np.float32([0.1, -1000]), np.float32([0.3, 5])),
            "gear": spaces.Discrete(3, start=5),
            "more": spaces.Dict(
                {
                    "keys": spaces.MultiDiscrete([2, 4], start=[1, -2]),
                    "level": spaces.Box(0, 7, (1,), np.int32),
                }
            ),
        }
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample(), {}

    def step(self, action):
        if not self.action_space.contains(action):
            os._exit(99)
        return self.observation_space.sample(), 1.0, self.np_random.random() < 0.1, False, {}


class Match(gym.Env):
    """One step: repeat the cue that was shown, in any units."""

    def __init__(self, discrete=False, unit=1.0):
        self.discrete, self.unit = discrete, unit
        self.observation_space = spaces.Box(-np.inf, np.inf, (1,))
        self.action_space = spaces.Discrete(2) if discrete else spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = self.np_random.integers(2)
        return np.float32([self.unit * (3 + self.cue)]), {}

    def step(self, action):
        hit = action == self.cue if self.discrete else 1 - abs(action[0] - (2 * self.cue - 1)) / 2
        return np.float32([self.unit * (3 + self.cue)]), self.unit * float(hit), True, False, {}


class Odd(gym.Env):
    """Declares or returns something wrong."""

    def __init__(self, flaw):
        self.flaw = flaw
        self.observation_space = spaces.Dict(
            {
                "x": spaces.Box(-1, 1, (3,)),
                "n": spaces.Discrete(2),
                "eye": spaces.Box(0, 1, (16, 16)),
            }
            | ({"note": spaces.Text(5)} if flaw == "text" else {})
        )
        self.action_space = spaces.Box(-np.inf if flaw == "unbounded" else -1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        observation = {"x": np.zeros(3), "n": 0, "eye": np.zeros((16, 16))}
        flaws = {
            "shape": {"x": np.zeros(4)},
            "range": {"n": 2},
            "bright": {"eye": np.full((16, 16), 255.0)},
            "words": {"x": "abc"},
        }
        if self.flaw == "missing":
            del observation["x"]
        return observation | flaws.get(self.flaw, {}), {}

    def step(self, action):
        return self.reset()[0], 0.0, False, False, {}


class Slider(gym.Env):
    """A bar to move to the right, which can be drawn. Stored runs rely on it staying as it is."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    observation_space = spaces.Box(0, 7, (1,))
    action_space = spaces.Discrete(3)

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        self.place, self.steps = 3, 0
        return np.float32([self.place]), {}

    def step(self, action):
        self.place, self.steps = int(np.clip(self.place + action - 1, 0, 7)), self.steps + 1
        return np.float32([self.place]), self.place / 7, False, self.steps == 6, {}

    def render(self):
        picture = np.full((64, 64, 3), 40 * self.steps, np.uint8)
        picture[:, 8 * self.place : 8 * self.place + 8] = 255, 0, 90
        return picture


class Mixed(gym.Env):
    """A little of everything: a drifting place, noise, a category, and an ending after 7 steps."""

    def __init__(self, glitch=False, image=False, choices=False):
        self.glitch, self.choices = glitch, choices
        seen = {"place": spaces.Box(-9, 9, (4,)), "colour": spaces.Discrete(2)}
        seen |= {"eye": spaces.Box(0, 255, (16, 16, 3), np.uint8)} if image else {}
        seen |= {"action_mask": spaces.MultiBinary(3)} if choices else {}
        self.observation_space = spaces.Dict(seen)
        self.action_space = spaces.Discrete(3) if choices else spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.place, self.steps = self.np_random.uniform(-1, 1), 0
        return self._observe(), {}

    def step(self, action):
        self.place, self.steps = self.place + np.asarray(action).item() / 2, self.steps + 1
        reward = -abs(self.place)
        if self.glitch and self.steps == 3:
            self.glitch, reward = False, 1e4
        return self._observe(), reward, self.steps == 7, False, {}

    def _observe(self):
        seen = self.observation_space.sample()
        seen["place"][0] = self.place
        if self.choices:
            seen["action_mask"][:] = 1, 1, 0
        return seen


class Guarded(Counter):
    """A safety layer lets through no action above 0.25, and says so in a reused array."""

    def __init__(self, report=None, **options):
        super().__init__(**options)
        self.report, self.done = report, np.zeros(1, np.float32)

    def step(self, action):
        self.done[:] = np.minimum(action, 0.25)
        info = {"executed_action": self.report or self.done} if action[0] > 0.25 else {}
        observation, *rest, _ = super().step(self.done)
        return observation.copy(), *rest, info


def guarded_batch(mode):
    return gym.vector.SyncVectorEnv([Guarded] * 4, autoreset_mode=mode)


for kind in (Counter, Zoo, Match, Odd, Slider, Mixed, Guarded):
    gym.register(f"{kind.__name__}-v0", kind)


def assert_counter_rows_are_whole(columns):
    """Rows [T] of one stream: each follows from the row before it, or is a clean reset."""
    tag, step, last_action = columns["vector"].T
    first, going_on = columns["is_first"], ~columns["is_first"][1:]
    assert all(np.isfinite(column).all() for column in columns.values())
    assert first[0]
    assert (first == (step == 0)).all()
    assert (columns["reward"] == step).all()
    assert (tag[1:] == tag[:-1])[going_on].all()
    assert (step[1:] == step[:-1] + 1)[going_on].all()
    assert (last_action[1:] == columns["action"][:-1, 0].clip(-1, 1))[going_on].all()
    assert len(set(tag[first])) == first.sum(), "an episode, or a seed, came twice"
