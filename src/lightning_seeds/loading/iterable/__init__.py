"""Reading an iterable dataset: its workers, real or logical, and the checks on its shards.

reader.py            sets up a pass, and acts on what the workers report
rebalancing.py       under logical ranks, makes each device step from shards of unequal length
rank_iterator.py     asks one rank's workers for batches, and merges them in torch's order
logical_workers.py   runs several workers in one process, on copies made by cloning.py
fetcher.py           one worker: seeds its generators, reads rows and collates them
shuffles.py          says which generators the workers share, and warns of a shuffle that loses rows
"""
