domain: reacher
task: easy
