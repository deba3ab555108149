# Any dm_control task: set env.domain and env.task.
suite: dmc
