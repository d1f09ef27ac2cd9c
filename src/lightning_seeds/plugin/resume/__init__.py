"""Saving a run at safe points, and resuming it from a checkpoint.

    step ─ step ─ optimizer step ─ scheduler ─ end-of-batch hooks ─┬─ validation ─┬─ epoch's end hooks ─┬─ ...
                                                              safe point     safe point            safe point

At a safe point no gradients are waiting for the optimizer and no hook is half done. An epoch, a count of
batches and what comes before the next batch are then enough to say where the run is. A checkpoint that is
saved anywhere else still opens: the part of the loop that it interrupted runs again, and the resume warns if
that changes the run. docs/architecture.md follows one save and one resume.

Start with `resumer`, which `training` and `evaluation` call for each part of Lightning's fit loop.

Choosing when to save:
    hook_calls          calls `Checkpoint` callbacks last, so that they save at a safe point
    signals             holds a signal back until the next safe point
    stop                keeps the values from before the hooks that Lightning adds when a run stops

Saving:
    recorder            follows the run, and builds our entry in the checkpoint
    state               defines that entry
    tracker             works out the position
    unsaved             reads the metrics, buffers and frozen layers that Lightning does not save
    step_map            records which batches make up each step, for replay
    store_gather        collects the other ranks' parts

Resuming:
    resumer             sets Lightning's loops to the position
    data                sets the loaders to it, and checks that they give the same data
    batch_size_change   converts the position if accumulation makes up for another batch size
    catch_up            runs again the hooks and batches whose effects no checkpoint holds
    restored            finds out which values the checkpoint has set
    older               converts the states of earlier releases

Used by both:
    snapshot            copies and compares the state of a run
    attributes          finds the plain attributes that are part of that state
    inexact             has the texts of the warnings
"""
