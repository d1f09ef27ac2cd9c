"""Records a trace of a run's steps, and finds the first step at which two traces differ.

`callback` hands Lightning's hooks to a `recording`, which gets its data from `digests` and `settings`,
and has `writing` append it to the files that `format` defines. `diff` gets two traces from `reading`, has
each step checked by `compare`, and chooses the likely fix.
"""
