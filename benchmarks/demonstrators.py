"""Scripted policies, and the FetchPush environment, for logged.py."""

import math
import types
from typing import Any

import mujoco
import numpy as np

BALANCE_GAINS = np.array([2.5, 11.4, 2.4, 3.0])  # LQR, on position, angle and their rates.
POLE_ENERGY = 29.4  # The squared rate of turn that lifts the pole by one unit of its cosine.
BEHIND, CLEARANCE = 0.06, 0.065  # Metres between the gripper and the block.


def swing_up(observation: Any) -> np.ndarray:
    """dm_control's cartpole at an action repeat of 2: pump energy in, then balance."""
    (position, cos, sin), (speed, turn) = observation["position"], observation["velocity"]
    if cos > 0.66:
        force = BALANCE_GAINS @ [position, math.atan2(sin, cos), speed, turn]
    else:
        surplus = turn**2 / POLE_ENERGY + cos - 1.18
        at_rest = cos < -0.95 and abs(turn) < 1 and abs(speed) < 0.5
        force = 0.63 * (surplus * turn * cos - speed) - 0.71 * position + 0.95 * at_rest
    return np.clip([force], -1, 1)


def push(observation: Any) -> np.ndarray:
    """FetchPush: go over the block to its far side, come down, and push it to the goal."""
    gripper, block = observation["observation"][:3], observation["achieved_goal"]
    to_goal = (observation["desired_goal"] - block) * [1, 1, 0]
    distance = np.linalg.norm(to_goal)
    ahead, offset = to_goal / distance, (gripper - block) * [1, 1, 0]
    along = offset @ ahead
    aside, low = np.linalg.norm(offset - along * ahead), gripper[2] < block[2] + 0.025
    if distance < 0.02:
        target = gripper
    elif along < -0.02 and aside < 0.025 and low:
        target = block + (min(0.4 * distance, 0.03) - 0.04) * ahead
    elif along < -0.045:
        target = block - BEHIND * ahead
    elif gripper[2] < block[2] + 0.045 and np.linalg.norm(offset) < 0.1:
        target = np.array([*gripper[:2], block[2] + 1.3 * CLEARANCE])
    else:
        target = block - BEHIND * ahead + [0, 0, CLEARANCE]
    return np.append(np.clip(18 * (target - gripper), -1, 1), 0).astype(np.float32)


def fetch_push() -> Any:
    import gymnasium
    from gymnasium_robotics.utils import mujoco_utils

    # Gymnasium-Robotics 1.4 compares NumPy integers with joint types, which MuJoCo 4 finds unequal.
    joints = {name: int(kind) for name, kind in mujoco.mjtJoint.__members__.items()}
    mujoco_utils.mujoco = types.SimpleNamespace(
        **vars(mujoco) | {"mjtJoint": types.SimpleNamespace(**joints)}
    )
    return gymnasium.make("FetchPush-v4")
