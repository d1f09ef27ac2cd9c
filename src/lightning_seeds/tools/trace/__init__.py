"""Records a trace of a run's steps, and finds the first step at which two traces differ.

`callback` hands Lightning's hooks to a `recording`, which gets its data from `digests` and `settings`,
and writes the files that `format` defines. `diff` reads two traces, has each step checked by
`compare`, and chooses the likely fix.
"""
