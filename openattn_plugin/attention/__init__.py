"""One forward step: the planner makes its metadata, and the eager or the replay back end runs it."""
