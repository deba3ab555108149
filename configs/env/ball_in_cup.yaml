domain: ball_in_cup
task: catch
