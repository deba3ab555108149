"""The user's own encoders and terms, in the learner."""

import pytest
import torch
from support import (
    CPU,
    IMAGE,
    MIXED_SPACES,
    TORQUES,
    VECTOR,
    assert_identical,
    awaken,
    make_learner,
    random_batch,
    snapshot,
)
from torch.testing import assert_close

from dreamer.collection.acting import Acting
from dreamer.errors import DreamerError
from dreamer.kernels.execution import Fused
from dreamer.learning.open_loop import predict_open_loop
from dreamer.models.controller import Controller
from dreamer.spaces import Field, Spaces

ENCODER = "model.encoders.vector=own_parts:awkward_encoder"
TERM = "learner.terms.inverse.factory=own_parts:InverseDynamics"
ALL = (ENCODER, TERM, "model.encoders.image=own_parts:convolution")
ALL += ("model.encoders.category=own_parts:embedding",)
OWN = "agent.world.encoder.own.0.module."


def update(learner, number):
    return learner.update(random_batch(learner, number), learner.noise(number))


@pytest.mark.parametrize("recipe", ["fast", "v3"])
def test_all_of_them_trains_but_what_is_frozen_and_the_kernels_agree(recipe):
    plain, fused = (
        awaken(
            make_learner(
                f"recipe={recipe}", "learner.optimiser.warmup=0", *ALL, spaces=MIXED_SPACES
            )
        )
        for _ in range(2)
    )
    fused.execute_with(Fused(1))
    before = snapshot(plain)
    assert_close(update(fused, 0).metrics, update(plain, 0).metrics, rtol=1e-3, atol=1e-4)
    gradients = [each.optimisers["model"].gradient for each in (fused, plain)]
    assert (gradients[0] - gradients[1]).norm() < 2e-3 * gradients[1].norm()
    for learner in (plain, fused):
        own = {k: v for k, v in learner.state_dict().items() if ".module." in k}
        still = {key for key, value in own.items() if torch.equal(value, before[key])}
        assert still - {f"{OWN}4.bias"} == {f"{OWN}1.weight", f"{OWN}1.bias"}
        assert own[f"{OWN}2.num_batches_tracked"] == 1


def test_an_update_with_dropout_repeats_after_a_resume():
    learner, resumed = (make_learner(ENCODER, TERM) for _ in range(2))
    update(learner, 0)
    resumed.load_state_dict(learner.state_dict())
    batch = random_batch(learner)
    for each in (learner, resumed):
        each.update(batch, each.noise(1))
    assert_identical(snapshot(resumed), snapshot(learner))


def test_batch_statistics_survive_a_skipped_update_a_rehearsal_and_a_report():
    learner = make_learner(ENCODER, "learner.length=8")
    batch, before = random_batch(learner), snapshot(learner)
    learner.rehearse()
    predict_open_loop(learner.agent.world, batch)
    batch["vector"][1] = torch.nan
    assert learner.update(batch, learner.noise(0)).skips_in_a_row == 1
    assert_identical(snapshot(learner), before | {"skips": torch.tensor(1)})
    assert learner.agent.world.encoder.own[0].module.training


@pytest.mark.parametrize("fused", [False, True])
def test_acting_takes_the_learners_statistics_and_drops_nothing(fused):
    learner = awaken(make_learner(*ALL, spaces=MIXED_SPACES))
    update(learner, 0)
    controller = Controller(learner.model, MIXED_SPACES, CPU)
    controller.load_flat(torch.cat(learner.agent.acting_tensors()))
    batch = random_batch(learner, 1)
    seen = {key: batch[key][:1, 0] for key in ("vector", "category", "image")}
    arguments = (seen, torch.tensor([True]), "mode")
    expected = Acting(learner.agent.eval(), 1, 0)(*arguments)
    assert_close(Acting(controller, 1, 0, fused)(*arguments), expected)


def test_an_encoder_gets_its_key_in_its_own_shape_and_ours_gets_the_rest():
    grid = Field(("arm", "grid"), "vector", (2, 3), "float32")
    tail, depth = Field(("tail",), "vector", (), "float32"), Field(("depth",), "image", (8, 8), "f")
    learner = make_learner(
        *(f"model.encoders.{key}=own_parts:Recorder" for key in ("arm.grid", "depth")),
        spaces=Spaces((VECTOR, grid, tail, IMAGE, depth), (TORQUES,)),
    )
    encoder = learner.agent.world.encoder
    encoder.moments[0] = 3
    seen = {"vector": torch.arange(12.0)[None], "image": torch.zeros(1, 64, 64, 4).byte()}
    seen["image"][0, 5, 9, 3] = 51
    seen["history"] = torch.zeros(1, 2 * (12 + 3))
    encoder.vector[0].weight.data.normal_()  # Those on the history start at 0.
    embedding = encoder(seen)
    assert encoder.own[0].module.seen.tolist() == [[[5, 6, 7], [8, 9, 10]]]
    picture = encoder.own[1].module.seen
    assert picture.shape == (1, 1, 64, 64)
    assert picture[0, 0, 5, 9] == picture.sum() == 0.2
    seen["vector"][0, 5:11] = seen["image"][..., 3] = seen["history"].view(2, 15)[:, 5:11] = 7
    assert_identical(encoder(seen), embedding)
    seen["vector"][0, 11] = 0
    assert not torch.equal(encoder(seen), embedding)


def test_a_term_adds_its_weighted_mean_and_sees_windows_time_first():
    size = ("learner.terms.values.factory=own_parts:FeatureSize", "learner.terms.values.weight=7")
    without, learner = make_learner(), make_learner(*size)
    batch, noise = random_batch(learner), learner.noise(0)
    outcome = learner.objective(batch, noise)
    expected = torch.cat(list(outcome.latents.values()), -1).square().mean()
    assert_close(outcome.metrics["loss/values"], expected)
    assert_close(outcome.total, without.objective(batch, noise).total + 7 * expected)

    learner = make_learner(TERM)
    learner.objective(batch, noise)
    steps = learner.agent.user_terms["inverse"].module.seen
    assert_identical(steps.observation["vector"], batch["vector"][:, 1:].transpose(0, 1))
    assert_identical(steps.last_action, batch["action"][:, :-1].transpose(0, 1))


def test_a_term_of_weight_zero_is_not_built():
    learner = make_learner(
        *("learner.terms.off.factory=nowhere:nothing", "learner.terms.off.weight=0"),
        *("learner.weights.image=0", "learner.weights.reward=0"),
        spaces=MIXED_SPACES,
    )
    learner.agent.world.decoder.image.register_forward_hook(lambda *_: pytest.fail("It decoded."))
    logged = {key for key in update(learner, 0).metrics if key.startswith("loss/")}
    assert {"loss/vector", "loss/dynamics"} <= logged
    assert not {"loss/off", "loss/image", "loss/reward"} & logged


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.encoders.vectr=own_parts:Recorder", "not observed.*vector"),
        ("model.encoders.vector=own_parts:no_module", "must return a torch.nn.Module"),
        ("model.encoders.vector=own_parts:too_narrow", r"cannot read .*\['N', 5\]"),
        ("model.encoders.image=own_parts:unflattened", r"gave \[2, 2, 62, 62\].*Flatten"),
        ("learner.terms.critic.factory=own_parts:FeatureSize", "built-in loss"),
        ("learner.terms.x.factory=own_parts:Number", "tensor of floats, not float"),
        ("learner.terms.x.weight=2", "learner.terms.x.factory is missing"),
    ],
)
def test_a_mistake_is_named(setting, message):
    with pytest.raises(DreamerError, match=message):
        update(make_learner(setting, spaces=MIXED_SPACES), 0)


def test_a_term_may_have_the_name_of_one_of_the_world_models_losses():
    def outcome(name):
        term = f"learner.terms.{name}"
        learner = awaken(make_learner(f"{term}.factory=own_parts:FeatureSize", f"{term}.weight=3"))
        return learner.objective(random_batch(learner), learner.noise(0))

    apart, clashing = outcome("own"), outcome("history")
    assert torch.equal(clashing.total, apart.total)
    assert clashing.metrics["loss/history"] == apart.metrics["loss/own"]
    assert clashing.metrics["loss/builtin.history"] == apart.metrics["loss/history"]
