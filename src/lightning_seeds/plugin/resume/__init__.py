"""Saving at safe points, and going on from a checkpoint.

    step ─ step ─ optimizer step ─ scheduler ─ end-of-batch hooks ─┬─ validation ─┬─ epoch's end hooks ─┬─ ...
                                                              safe point     safe point            safe point

At a safe point no gradients are pending and no hook is half done. Its position is an epoch, a count of
batches, and what is still to come before the next batch. docs/architecture.md follows a save and a resume.

Saving:   `hook_calls` and `signals` bring saves to safe points. `recorder` builds the `state`, with the
          position from `tracker`, the metrics and buffers from `unsaved`, and the ranks' parts by
          `store_gather`. After a `stop`, it describes the last safe point before that.
Resuming: `resumer` sets the loops to the position, and `data` the loaders. `catch_up` runs again what no
          checkpoint holds, and uses a `snapshot` to undo or to report what that changes. `inexact` has the
          warnings, and `older` all that only the states of earlier releases need.
"""
