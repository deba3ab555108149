domain: dog
task: stand
