"""Each suite has `measure(contest)`, `tables(runs)`, and its defaults `REPEATS` and `SECONDS`.

The ranks import the frameworks. The command's own process does not.
"""
