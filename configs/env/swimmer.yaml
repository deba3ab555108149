domain: swimmer
task: swimmer6
