"""Reading an iterable dataset: its workers, real or logical, and the checks on its shards.

reader.py            sets up a pass, and acts on what the workers report
rebalancing.py       under logical ranks, makes each device step from shards of unequal length
rank_iterator.py     merges the batches of one rank's workers, in torch's order
prefetch_queue.py    decides which worker each request is for
logical_workers.py   runs several workers in one process, on copies made by cloning.py
fetcher.py           one worker: seeds its generators as scopes.py says, reads rows and collates them
first_row.py         with shuffles.py, warns of a shuffle that loses rows
"""
