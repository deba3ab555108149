"""The caller's environment variables stay out of what `fit` stores."""

import functools
import json
import os

import numpy as np
import pytest

from dreamer.api.passing import as_settings
from dreamer.errors import DreamerError
from dreamer.settings.imports import imported

SECRET = "hunter2-of-the-caller"
IMPORTS = "from os import environ, environb\n"
SCRIPTS = {
    "global": "class make:\n def __new__(cls): return environ['TOKEN']",
    "bytes": "def make(): return environb[b'TOKEN'].decode()",
    "method": "get = environ.get\ndef make(): return get('TOKEN')",
    "view": "items = environ.items()\ndef make(): return dict(items)['TOKEN']",
    "default": "def make(variables=environ): return variables['TOKEN']",
    "closure": "make = (lambda variables: lambda: variables['TOKEN'])(environ)",
    "partial": "import functools\nmake = functools.partial(environ.get, 'TOKEN')",
    "attribute": "class Maker:\n def __call__(self): return self.variables['TOKEN']\n"
    "make = Maker()\nmake.variables = environ",
}
COPIES = {
    "dict": lambda: os.environ.copy() | {"MUJOCO_GL": "egl"},
    "bytes": lambda: dict(os.environb),
    "pairs": lambda: [f"{name}={value}" for name, value in os.environ.items()],
    "text": lambda: json.dumps(dict(os.environ)),
}


@pytest.fixture(autouse=True)
def secret(monkeypatch):
    monkeypatch.setenv("TOKEN", SECRET)


@pytest.mark.parametrize("script", SCRIPTS)
def test_passed_code_reads_the_variables_of_whoever_runs_it(script, monkeypatch):
    exec(IMPORTS + SCRIPTS[script], names := {"__name__": "__main__"})
    stored = as_settings({"env.factory": names["make"]})["env.factory"]
    assert SECRET.encode() not in stored.pickled
    monkeypatch.setenv("TOKEN", "another's")
    assert imported(stored)() == "another's"


@pytest.mark.parametrize("copy", COPIES)
def test_a_copy_of_the_variables_is_refused(copy):
    with pytest.raises(DreamerError, match=r"env\.factory: print holds a copy.*Read os\.environ"):
        as_settings({"env.factory": functools.partial(print, COPIES[copy]())})


def test_settings_may_hold_a_few_variables_but_not_all():
    few = {"env.kwargs": {name: os.environ[name] for name in ("PATH", "TOKEN")}}
    assert as_settings(few) == few
    with pytest.raises(DreamerError, match=r"env\.kwargs holds a copy"):
        as_settings({"env.kwargs": {"variables": os.environ}})


def test_tuples_bytes_and_numpy_keys_stay_what_they_are():
    kwargs = as_settings({"env.kwargs": {"a": {np.int64(7): (1, [b"x"])}}})["env.kwargs"]
    assert repr(kwargs) == "{'a': {7: (1, [b'x'])}}"
