"""Runs a data pipeline briefly in real rank and worker processes, and reports its seeding faults.

An audit first records and then judges:

    run                       decides which runs to make, and hands their records to the judges
    launch                    starts the ranks of one run, and watches for a crash or a hang
    rank, probe, membership   work within those processes, and fill in the `records`
    draws, shards, splits     judge the records, as does `stock` under --with-plugin
    training                  trains the model under --model, and judges its traces

The judges compare a run with the "reference", which is a run of the same pipeline in one process.
"""
