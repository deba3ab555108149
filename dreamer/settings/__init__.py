"""What a run can be asked for: the keys, their types, their files and their past."""
