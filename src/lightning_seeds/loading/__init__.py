"""Seeded loaders. Nothing here needs Lightning.

A request for a batch passes through these modules, and the batch comes back the same way:

    loader.py       the object that users hold, which is of their own loader's class
    driver.py       knows which epoch it is, and saves and restores the position
    epoch.py        counts the batches of one epoch, and finds the place to resume at
    subclasses.py   runs the `__iter__` of a DataLoader subclass, if there is one
    reader.py       makes the requests of one pass (mapped/reader.py, iterable/reader.py)
    workers.py      takes each request to a worker process, if the loader has any
    fetcher.py      seeds the generators, reads and collates (mapped/fetcher.py, iterable/fetcher.py)

These words are used throughout. A *pass* is one iteration over a loader. A short loader among several takes
more than one pass in an epoch, and `cycle` numbers them. A device may run several logical ranks. A *device
step* then holds one batch, a *micro-batch*, for each of them, and otherwise it is just one batch. A *cursor*
is what a loader needs to go on from a batch, besides the epoch and the count of batches. To *fast-forward* is
to read an epoch again up to a checkpoint and drop the batches. An *opaque* loader is one whose work we cannot
do for it, so it is iterated as it is.
"""
