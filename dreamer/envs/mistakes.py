"""One line for an error in a user's environment: what it is, where, and what to do."""

import re
import sysconfig
import traceback
from pathlib import Path
from typing import Any

from dreamer.errors import DreamerError

RESET = "reset() must return (observation, info), where info is a dict that may be empty."
STEP = "step() must return five values: (observation, reward, terminated, truncated, info)."
ARRAYS = "Actions are NumPy arrays; convert them with torch.as_tensor(action)."
# The first pattern that the error matches gives the advice.
ADVICE = {
    r"reset\(\) got an unexpected keyword argument '(seed|options)'": (
        "Define it as reset(self, *, seed=None, options=None)."
    ),
    r"values to unpack \(expected 5": STEP,  # In a wrapper, before we see the result.
    r"EOFError: EOF when reading a line": (
        "It waits for a key, but standard input is closed. Run it in a terminal (docker run -it), "
        "and not with collector=ray."
    ),
    r"'numpy\.\w+' object has no attribute '(clamp|cpu|cuda|detach|float|long|numpy|to|unsqueeze"
    r"|dim|clone|abs|norm|pow)_?'|must be (a )?Tensor, not numpy|received an invalid combination "
    r"of arguments - got \(numpy": ARRAYS,
    r"No OpenGL rendering backend|OpenGL platform library has not been loaded|gladLoadGL": (
        "If it renders for itself, set MUJOCO_GL=egl or MUJOCO_GL=osmesa."
    ),
    r"No module named 'imageio'": "Run pip install '.[mujoco]' in the dreamer checkout.",
    r"No module named 'ale_py'": "Run pip install '.[atari]' in the dreamer checkout.",
    r"ModuleNotFoundError": "Install that module, or add its folder to PYTHONPATH.",
}
_OURS = Path(__file__).parents[1]
_LIBRARIES = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]


class RemoteError(Exception):
    """An environment's error in another process, already described."""


def describe(error: BaseException) -> str:
    if isinstance(error, RemoteError | DreamerError):
        return str(error)
    text = f"{type(error).__name__}: {' '.join(str(error).split())}".rstrip(".: ")
    advice = next((advice for pattern, advice in ADVICE.items() if re.search(pattern, text)), "")
    frames = traceback.extract_tb(error.__traceback__)
    if advice == ARRAYS and "step" not in (frame.name for frame in frames):
        advice = ""
    frame = users_frame(error)
    place = f", at {frame.filename}:{frame.lineno} in {frame.name}: {frame.line}" if frame else ""
    return f"{text}{place.rstrip(': ')}. {advice}".rstrip()


def method_of(env: Any, name: str) -> str:
    """Where the environment defines a method whose result is wrong, as a sentence."""
    method = getattr(type(env.unwrapped), name)
    code = getattr(method, "__code__", None)
    return f"See {code.co_filename}:{code.co_firstlineno}, or a wrapper of it." if code else ""


def users_frame(error: BaseException) -> traceback.FrameSummary | None:
    """The innermost line of the user's code, or else of an installed environment's."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not (frame.filename.startswith("<") or Path(frame.filename).is_relative_to(_OURS))
    ]
    own = [f for f in frames if is_users(f.filename)]
    installed = [
        frame
        for frame in frames
        if "-packages/" in frame.filename
        and not re.search(r"/gymnasium/(core|wrappers|vector|envs/registration)", frame.filename)
    ]
    return next(reversed(own or installed), None)


def is_users(file: str | None) -> bool:
    return file is not None and not any(map(Path(file).is_relative_to, (_OURS, *_LIBRARIES)))
