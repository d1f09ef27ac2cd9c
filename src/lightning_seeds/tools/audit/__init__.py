"""Runs a data pipeline briefly in real rank and worker processes, and reports its seeding faults.

An audit first records and then judges. Each of its runs is a `Job`, and brings back a `Run` (see `records`):

    run                       `audit` decides which runs to make, and hands their records to the judges
    launch                    starts the ranks of one run, through `runs.processes`
    rank_trainer, rank        within a rank, build the target and a Trainer, and read the loaders
    probe, membership         meanwhile record each fetch's draws and rows, and what a dataset holds
    draws, shards, splits     judge the records, as does `stock` under --with-plugin
    identity                  tells those judges which fields name a row
    training                  trains the model under --model, and judges its traces
    report                    holds the findings, and prints them

The data is read in up to five runs. The first is compared with each of the others:

    first         the layout that was asked for
    second        the same again, if possible in fresh interpreters: is it repeatable?
    reference     one process with no workers: do the shards add up to its rows?
    no workers    do the batches depend on the worker count?
    stock         under --with-plugin, the same without it: has the plugin kept the rows and the pairs?
"""
