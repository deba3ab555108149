"""The moving averages of an episode, and that all who compute them agree."""

import math

import numpy as np
import onnxruntime
import pytest
import torch
from support import CHOICE, IMAGE, awaken, make_learner, make_stepper, small_config, toy
from torch.testing import assert_close

from dreamer.api.world import LoadedWorldModel
from dreamer.envs.opening import make_environment
from dreamer.export import export_onnx
from dreamer.learning.filtering import fill_latents
from dreamer.models.history import History
from dreamer.spaces import Field, Spaces


def test_each_span_averages_the_squashed_vector_the_category_and_the_last_action():
    seen = (
        Field(("x",), "vector", (1,), "float32"),
        Field(("c",), "category", (), "i", (0,), (1,)),
    )
    history = History([2, 4], Spaces(seen, (Field(("a",), "vector", (1,), "f", (-1,), (1,)),)))

    def advance(averages, x, category, action, is_first):
        observation = {"vector": torch.tensor([[x]]), "category": torch.tensor([[category]])}
        return history.advance(
            averages, torch.tensor([[action]]), observation, torch.tensor([is_first])
        )

    first = advance(torch.full((1, 8), math.nan), math.expm1(4), 0, math.nan, True)
    assert first[0].tolist() == pytest.approx([4, 1, 0, 0] * 2)
    second = advance(first, -math.expm1(8), 1, -1.0, False)
    assert second[0].tolist() == pytest.approx([-2, 0.5, 0.5, -0.5, 1, 0.75, 0.25, -0.25])


def test_a_new_encoder_reads_the_present_and_not_yet_the_past():
    encoder = make_learner().agent.world.encoder
    seen = {"vector": torch.randn(2, 5), "history": torch.randn(2, 16)}
    assert torch.equal(encoder(seen), encoder(seen | {"history": -seen["history"]}))
    assert not torch.equal(encoder(seen), encoder(seen | {"vector": -seen["vector"]}))
    assert (encoder.gates()[:5] == 0.5).all()
    assert (encoder.gates()[5:] < 0.25).all()


@pytest.mark.parametrize(("gate", "factor"), [(0.125, 0.25), (0.75, 0.75)])
def test_the_encoder_reads_the_past_as_openly_as_24_present_inputs_at_most(gate, factor):
    # 24 gates of 0.25 are 6. Sixteen of 0.125 are within that, and those of 0.75 are twice as much.
    encoder = awaken(make_learner()).agent.world.encoder
    encoder.gate_logits.data = torch.tensor([0.25] * 5 + [gate] * 16).logit() / 10
    read = []
    encoder.vector.register_forward_pre_hook(lambda _, inputs: read.extend(inputs))
    seen = {"vector": torch.ones(1, 5), "history": torch.ones(1, 16)}
    encoder(seen)
    assert_close(read[0][:, :5], 0.5 * encoder.targets(seen)["vector"])
    assert_close(read[0][:, 5:], factor * encoder.history(seen["history"]).flatten(1))


def test_images_alone_have_none():
    world = make_learner(spaces=Spaces((IMAGE,), (CHOICE,))).agent.world
    assert world.initial(2).history.shape == (2, 0)


@pytest.mark.parametrize("compiled", [False, True])
def test_collection_logs_the_loaded_model_and_the_export_agree_over_episode_ends(compiled):
    settings = (*toy("Mixed"), "model.rssm.history=[2,5]", f"compile={compiled}")
    config = small_config(*settings)
    spaces = make_environment(config.env, 0).spaces
    agent = awaken(make_learner(*settings, spaces=spaces)).agent.eval().requires_grad_(False)
    stepper, slot = make_stepper(*settings, steps=20)
    stepper.acting.controller.load_flat(torch.cat(agent.acting_tensors()))
    stepper.fill(slot, "mode")
    rows = {key: column[:, 0] for key, column in slot.items()}
    assert rows["is_first"].nonzero().flatten().tolist() == [0, 8, 16]
    places = rows["vector"].sign() * rows["vector"].abs().log1p()
    assert_close(rows["history"][9, :4], (places[8] + places[9]) / 2)
    assert_close(rows["history"][9, -1:], rows["action"][8] / 5)
    stored = torch.cat([rows[key] for key in ("h", "z", "history")], -1)

    logged = rows | {key: torch.zeros_like(rows[key]) for key in ("h", "z", "history")}
    fill_latents(agent.world, logged)
    assert_close(logged, rows, atol=1e-4, rtol=0)

    seen = {"place": rows["vector"].numpy(), "colour": rows["category"][:, 0].long().numpy()}
    model = LoadedWorldModel(agent.world, spaces, config, None)
    belief = model.observe({key: x[8:13] for key, x in seen.items()}, rows["action"][8:12].numpy())
    assert_close(torch.cat(belief[:3]), stored[12], atol=1e-4, rtol=0)
    if compiled:  # Exporting is slow, and the same either way.
        return

    session = onnxruntime.InferenceSession(export_onnx(agent, spaces, 1)[0])
    for t, is_first in enumerate(rows["is_first"]):
        if is_first:
            state = np.zeros((1, stored.shape[1] + 1), np.float32)
        inputs = {f"observation.{key}": x[t : t + 1] for key, x in seen.items()}
        _, state = session.run(None, inputs | {"state": state})
        np.testing.assert_allclose(state[0, :-1], stored[t], atol=1e-4)
