import time
from contextlib import closing

import numpy as np
import psutil
import pytest
import torch
from support import CPU, alive, python, small_config, toy, wait_for
from toy_envs import assert_counter_rows_are_whole

from dreamer.collection.collector import Collector, make_workers
from dreamer.collection.inline import InlineWorkers
from dreamer.collection.mailbox import BOXES, Mailbox, open_boxes
from dreamer.collection.protocol import Weights
from dreamer.envs.opening import make_environment
from dreamer.errors import DreamerError
from dreamer.models.controller import Controller
from dreamer.records import numpy_views
from dreamer.system.processes import Failure


class Rig:
    """A collector whose weights act with a number that reveals their version."""

    def __init__(self, *overrides, workers=None):
        config = small_config(*overrides)
        spaces = make_environment(config.env, 0).spaces
        self.controller, self.version = (
            Controller(config.model, spaces, CPU).requires_grad_(False),
            0,
        )
        self.workers = workers or make_workers(config, len(self.weights().flat))
        self.collector, self.rollouts = Collector(config, spaces, self.workers, [0]), []

    def weights(self):
        self.version += 1
        actor = self.controller.actor
        actor.mean.weight.zero_()
        actor.mean.bias.fill_(self.version / 1000)
        return Weights(self.version, torch.cat(self.controller.acting_tensors()))

    def receive(self):
        for stream, (_, rows, summary) in self.collector.receive(0.05):
            self.rollouts.append((stream, rows.clone(), summary))

    def collect(self, count):
        def enough():
            while self.collector.has_free_slot():
                self.collector.order(self.weights(), "mode")
            self.receive()
            return len(self.rollouts) >= count

        wait_for(enough)

    def assert_whole_and_current(self):
        for stream in {stream for stream, *_ in self.rollouts}:
            rows = torch.cat([rows for first, rows, _ in self.rollouts if first == stream])
            for env in range(rows.shape[1]):
                assert_counter_rows_are_whole(numpy_views(rows[:, env]))
        for _, rows, summary in self.rollouts:
            assert np.allclose(
                rows["action"][~rows["is_last"]].atanh() * 1000, summary.version, rtol=1e-3
            )

    def close(self):
        self.workers.close()


def test_workers_act_on_one_version_pause_without_orders_and_shut_down():
    with closing(Rig(*toy("Counter"), "collector.workers=2", "collector.envs=3")) as rig:
        rig.collect(10)
        wait_for(
            lambda: rig.collect(len(rig.rollouts) + 1) or len({r[0] for r in rig.rollouts}) == 2
        )
        wait_for(lambda: rig.receive() or not rig.collector.steps_under_way)
        assert not rig.collector.receive(0.3)
        rig.assert_whole_and_current()
        assert len({summary.version for *_, summary in rig.rollouts}) == len(rig.rollouts)
        processes = [psutil.Process(child.process.pid) for child in rig.workers.children.values()]
    assert not any(map(alive, processes))


@pytest.mark.parametrize("fault", ["kill", "hang"])
def test_a_worker_lost_in_mid_write_is_replaced(fault, tmp_path):
    faulty = toy("Counter", length=30, fault=fault, at=20, once_in=tmp_path)
    with closing(Rig(*faulty, "collector.rollout_timeout=3")) as rig:
        rig.collect(6)
        assert rig.collector.take_restarts() == 1
        rig.assert_whole_and_current()
        assert rig.rollouts[2][1]["is_first"][0].all()
        assert rig.rollouts[2][2].version > rig.rollouts[1][2].version + 1


def test_time_that_the_trainer_spends_elsewhere_is_no_hang():
    with closing(Rig(*toy("Counter"), "collector.rollout_timeout=2")) as rig:
        rig.collect(1)
        rig.collector.order(rig.weights(), "mode")
        time.sleep(3)  # As while compiling.
        rig.collect(8)
        assert rig.collector.take_restarts() == 0


def test_the_handshake_times_out_by_name():
    rig = Rig(*toy("Counter"), "collector.handshake_timeout=0.01", "collector.max_failures=2")
    with (
        closing(rig),
        pytest.raises(
            DreamerError, match=r"(?s)2 times in a row.*collector.handshake_timeout=0.01"
        ),
    ):
        rig.collect(1)


def test_a_worker_that_dies_before_the_end_of_every_episode_ends_the_run():
    class Mortal(InlineWorkers):
        def poll(self, timeout):
            events = super().poll(timeout)
            dies = any(getattr(event, "serial", 0) % 4 == 3 for _, event in events)
            return [*events, (0, Failure("It was killed."))] if dies else events

    with pytest.raises(DreamerError, match=r"(?s)no episode finished.*It was killed"):
        Rig(*toy("Counter", length=100), workers=Mortal()).collect(40)
    Rig(*toy("Counter", length=10), workers=Mortal()).collect(40)


def test_a_rollout_delivered_twice_is_received_once():
    class Stuttering(InlineWorkers):
        def poll(self, timeout):
            return [event for event in super().poll(timeout) for _ in range(2)]

    rig = Rig(*toy("Counter"), workers=Stuttering())
    rig.collect(6)
    rig.assert_whole_and_current()


def test_no_box_is_rewritten_while_an_order_names_it():
    mailbox, held = Mailbox(3), []
    for version in range(BOXES + 2):
        held.append(
            mailbox.publish(Weights(version, torch.full((3,), version)), [box for box, _ in held])
        )
    assert [version for _, version in held] == [*range(BOXES), BOXES - 1, BOXES - 1]
    assert all((open_boxes(mailbox.fd)[box] == version).all() for box, version in held)


def test_workers_and_evaluation_do_without_tensordict():
    code = "import sys, dreamer.collection.pool, dreamer.collection.evaluation"
    assert python("-c", f"{code}; print('tensordict' in sys.modules)").stdout == "False\n"
