"""Makes short runs of a user's code and compares them. Both `audit` and `verify` are built on it.

processes    starts the processes of one run, watches for a crash or a hang, and ends them all
harness      what a run puts into the user's Trainer: a logger that records nothing, and a worker count
comparison   says how a second run's trace differs from the first's, and what the likely fix is
"""
