"""The observations and rewards of the suite's common tasks, without named indexing, for one simulation or many."""
