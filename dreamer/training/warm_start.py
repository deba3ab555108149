"""`init_from`: a new run that starts from another's weights."""

from dreamer.learning.learner import Learner
from dreamer.runs.checkpoints import Checkpoint, load_newest
from dreamer.runs.compatibility import check_tensors, check_transferable
from dreamer.settings.config import Config
from dreamer.settings.references import own_path
from dreamer.spaces import Spaces
from dreamer.training.limit import tensors_for


def find_source(config: Config, spaces: Spaces) -> Checkpoint | None:
    """None without `init_from`. Only its tensors are used, so none of its code is imported."""
    if config.init_from is None:
        return None
    source = load_newest(own_path(config.init_from, "init_from"), key="init_from")
    check_transferable(source, config, spaces)
    return source


def start_from(source: Checkpoint, learner: Learner) -> None:
    """Optimisers start afresh, and so does a term that the source lacks or has at another width."""
    stored, live = tensors_for(learner, source), learner.agent.state_dict(prefix="agent.")
    for name, term in learner.agent.terms.items():
        own = term.state_dict(prefix=f"agent.terms.{name}.")
        if any(stored.get(key, tensor).shape != tensor.shape for key, tensor in own.items()):
            stored |= own
    live = {key: tensor for key, tensor in live.items() if key in stored or "terms." not in key}
    check_tensors(stored, live)
    for key, tensor in live.items():
        tensor.copy_(stored[key])
    learner.restart_average()
