domain: point_mass
task: easy
