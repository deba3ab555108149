"""Under torchrun: each rank learns from half of a batch, beside a lone learner with all of it."""

import sys

import torch
from support import CPU, awaken, make_learner, random_batch, snapshot

from dreamer.kernels.capture import captured_update
from dreamer.learning.objective import Noise
from dreamer.learning.ranks import Ranks

device = torch.device(sys.argv[1])
ranks = Ranks.join(CPU, timeout=240)  # Unlike NCCL, gloo lets two ranks share a GPU.
mine = slice(2 * ranks.index, 2 * ranks.index + 2)
for recipe in ("fast", "v3", "v1"):
    whole = awaken(make_learner(f"recipe={recipe}", device=device))
    half = make_learner(f"recipe={recipe}", "learner.batch_size=2", device=device, ranks=ranks)
    half.load_state_dict(whole.state_dict())
    update_half = half.update
    if device.type == "cuda":
        update_half = captured_update(half, random_batch(half), half.noise(0))
    for update in range(100 if recipe == "fast" else 5):
        batch, noise = random_batch(whole, update), whole.noise(update)
        if update == 2:  # Only rank 1 sees it, and both must skip.
            batch["reward"][3, 2] = torch.nan
        if compared := update < 5:
            whole.load_state_dict(half.state_dict())
            whole.update(batch, noise)
        part = {key: value[mine] for key, value in batch.items()}
        update_half(part, Noise(*(each[..., mine, :].contiguous() for each in noise)))
        if compared and update != 2:
            for name, optimiser in whole.optimisers.items():
                torch.testing.assert_close(half.optimisers[name].gradient, optimiser.gradient)
            torch.testing.assert_close(
                dict(half.agent.named_buffers()), dict(whole.agent.named_buffers())
            )
    torch.testing.assert_close(
        *ranks.share({k: v.cpu() for k, v in snapshot(half).items()}), rtol=0, atol=0
    )
    assert half.skips == 1
print("agreed")
ranks.close()
