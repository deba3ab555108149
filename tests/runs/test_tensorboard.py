"""What TensorBoard shows, through the loader that it uses by default."""

import json

from support import wait_for
from tensorboard.context import RequestContext
from tensorboard.data import provider, server_ingester
from tensorboard.util.grpc_util import ChannelCredsType

from dreamer.loggers.tensorboard_sink import open_tensorboard


def launch(run_dir, reached, episodes, saved):
    """Logs (frames, return) for each episode. The first `saved` are in the checkpoint."""
    sink = open_tensorboard(run_dir, reached)
    rows = [{"frames": frames, "episode/return": value} for frames, value in episodes]
    for row in rows:
        sink.write(row)
    sink.close("stopped", lambda: False)
    with (run_dir / "metrics.jsonl").open("a") as metrics:
        metrics.writelines(json.dumps(row) + "\n" for row in rows[:saved])


def test_episodes_that_end_together_are_all_shown_and_lost_ones_are_not(tmp_path):
    launch(tmp_path, 0, [(40, 1), (40, 2), (40, 3), (40, 4), (41, -1), (80, -2)], saved=4)
    launch(tmp_path, 40, [(42, 5), (70, 6), (70, 7)], saved=3)
    loader = server_ingester.SubprocessServerDataIngester(
        server_ingester.get_server_binary(),
        str(tmp_path / "tensorboard"),
        reload_interval=0,
        channel_creds_type=ChannelCredsType.LOCAL,
        extra_flags=["--host=127.0.0.1"],
    )
    loader.start()
    try:
        (run,) = wait_for(
            lambda: loader.data_provider.read_scalars(
                RequestContext(),
                experiment_id="",
                plugin_name="scalars",
                downsample=100,
                run_tag_filter=provider.RunTagFilter(),
            )
        ).values()
    finally:
        loader._stdin_handle.close()  # Ends the server.
    shown = [(point.step, point.value) for point in run["episode/return"]]
    assert shown == [(40, 1), (41, 2), (42, 3), (43, 4), (44, 5), (70, 6), (71, 7)]
