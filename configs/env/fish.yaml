domain: fish
task: swim
