"""Owns a loader's position: which epoch is open, how far it has got, and how to save and restore that.

The Trainer, `seed_loader`, replay and the audit all go through a `LoaderDriver`. It picks the `Reader` that
suits the loader, and makes an `Epoch` for each epoch.
"""

import dataclasses
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, MapDataPipe

from lightning_seeds.errors import SeedError, cause_of, with_cause
from lightning_seeds.generators.registry import adapter_for
from lightning_seeds.generators.settings import Settings
from lightning_seeds.loading import torch_private
from lightning_seeds.loading.epoch import Epoch, place_after
from lightning_seeds.loading.iterable.reader import IterableReader
from lightning_seeds.loading.iterable.rebalancing import Devices
from lightning_seeds.loading.loader_id import LoaderId
from lightning_seeds.loading.mapped.reader import MapReader
from lightning_seeds.loading.mapped.sample_ids import Ids
from lightning_seeds.loading.order.samplers import SavedPass
from lightning_seeds.loading.passes import Failed, Pass
from lightning_seeds.loading.reader import PassPlan, Reader
from lightning_seeds.loading.sampler_epoch import SamplerEpoch
from lightning_seeds.loading.sequences import has_own_state, length_of
from lightning_seeds.loading.state import compatibility, stored
from lightning_seeds.loading.state.fingerprints import OTHER_ORDER, step_of
from lightning_seeds.loading.state.format import Cursor, LoaderState, SubclassCursor
from lightning_seeds.loading.subclasses import SubclassReader

Warn = Callable[[str], None]


def _must_be_sharded(loader: DataLoader[Any], loader_id: LoaderId) -> bool:
    return loader_id.shard and loader_id.world_size > 1 and not isinstance(loader.dataset, IterableDataset)


def _is_opaque(loader: DataLoader[Any], settings: Settings, loader_id: LoaderId) -> bool:
    """Whether we cannot do the work of `loader`, and must iterate it as it is."""
    if isinstance(loader.dataset, (IterDataPipe, MapDataPipe)):
        return True
    # Only an opaque loader has generators at these paths, so a user who declares one of them relies on the
    # loader being opaque. Lightning adds `__dataset` to a loader that is made in a hook.
    paths = ("loader.dataset", "loader.__dataset")
    is_named = any(key.startswith(paths) for key in (*settings.scopes, *settings.streams))
    is_own = torch_private.builds_own_iterator(loader) or (
        is_named and torch_private.overrides_iterator(loader)
    )
    return is_own and not _must_be_sharded(loader, loader_id)


def _reader_for(loader: Any, settings: Settings, loader_id: LoaderId, warn: Warn) -> Reader:
    """Choose how to read `loader`, and warn of whatever cannot be seeded that way."""
    adapter, name = adapter_for(type(loader)), type(loader).__name__
    if not isinstance(loader, DataLoader):
        is_dataset = isinstance(loader, IterableDataset)
        if not (adapter or is_dataset):
            warn(
                f"{name} is not a DataLoader. Its generators are seeded once an epoch, alike on all ranks. "
                "It is not sharded, workers that it starts are not seeded, and draws depend on the batch "
                "size. Use a DataLoader, or declare its scopes."
            )
        return IterableReader(loader, settings, loader_id, warn, is_opaque=not is_dataset)
    if _is_opaque(loader, settings, loader_id):
        cause = f"{name} has an iterator of its own, or reads a DataPipe"
        if _must_be_sharded(loader, loader_id):
            raise SeedError(
                f"{cause}, so the {loader_id} cannot be sharded among the ranks. Use a plain DataLoader, "
                "or a DistributedSampler with use_distributed_sampler=False."
            )
        warn(
            f"{cause}. Its draws repeat from run to run, but also across ranks and workers. "
            "Use a plain DataLoader."
        )
        return IterableReader(loader, settings, loader_id, warn, is_opaque=True)
    if adapter and adapter.prepare and (text := adapter.prepare(loader)):
        warn(text)
    if not getattr(loader, "in_order", True):
        warn(
            "in_order=False would make the batches depend on timing, so they are delivered in order. "
            "Remove it."
        )
    kind = IterableReader if isinstance(loader.dataset, IterableDataset) else MapReader
    reader = kind(loader, settings, loader_id, warn)
    has_own_code = torch_private.overrides_iterator(loader) or any(
        torch_private.overrides(loader, method) for method in ("__iter__", "__len__")
    )
    return SubclassReader(reader) if has_own_code else reader


def _close_with(owner: object, reader: Reader) -> None:
    """End persistent workers as soon as `owner` is dropped, as torch does for a loader.

    A reader is part of reference cycles. The garbage collector would close the workers' queues first, and
    then wait 5 s for each worker. The reader is held weakly, as its dataset may lead back to `owner`.
    """
    method = weakref.WeakMethod(reader.close)

    def close() -> None:
        if bound := method():
            bound()

    weakref.finalize(owner, close).atexit = False


class LoaderDriver:
    """Opens a loader's epochs at a cursor, hands out their passes, and saves and checks its state.

    By itself, each pass is the next epoch. An owner such as a Trainer sets `clock`, and then opens and ends
    the epochs itself. Any other pass, as when a hook peeks at the data, reads the clock's epoch from its
    start and leaves the position alone.

    A resume calls `meet`, then `data_changes` and `layout_changes`, then `expect` or `verify_between_epochs`,
    then `restore`, and gives the cursor from that to `open_epoch`.
    """

    def __init__(self, loader: Any, settings: Settings, loader_id: LoaderId, warner: Warn) -> None:
        torch_private.check_names()

        def warn(text: str) -> None:
            warner(with_cause(f"In the {loader_id}: {text}", cause_of(text)))

        self.original, self.settings, self.loader_id = loader, settings, loader_id
        self.reader = _reader_for(loader, settings.for_stage(loader_id.stage), loader_id, warn)
        if settings.sample_ids is not None:
            if self.reader.order is None:
                raise SeedError(
                    f"sample_ids needs a DataLoader over a map-style dataset, and the {loader_id} has no "
                    "indices. Leave sample_ids out, or pass it to seed_loader for the other loaders only. "
                    "In an iterable dataset, draw from current_seeds('shared').child(row_id)."
                )
            self.reader.ids_digest = Ids(loader.dataset, settings.sample_ids).digest()
        _close_with(self, self.reader)
        self.clock: Callable[[], int] | None = None  # It tells the owner's current epoch.
        # The other devices, if all of them take the owner's passes together.
        self.devices: Devices | None = None
        # It tells whether a pass that starts now is taken by this device alone, as in a hook.
        self.is_peeking: Callable[[], bool] = bool
        self.is_explicit = False  # The user made it, with `seed_loader`.
        self.sampler_epoch = SamplerEpoch()  # In a plain loop, this is one that watches the loader.
        self._returns = 0  # How often that has sent the loader back to the epoch that it had just finished.
        self._number, self._epoch = 0, Epoch(self.reader, self._varied(0))
        self._is_open = False  # An owner has opened `_epoch`, and has not ended it.
        self._earlier = Cursor()  # What the epoch before the open one has left. See `Epoch.left_behind`.
        self._passes: weakref.WeakSet[Pass] = weakref.WeakSet()  # The owner's passes, which `end_epoch` ends.

    def _varied(self, epoch: int) -> int:
        """The epoch as it goes into keys. For evaluation that is normally always 0."""
        return self.settings.varied(self.loader_id.stage, epoch)

    def open_epoch(
        self,
        number: int,
        done: int = 0,
        cursor: Cursor | None = None,
        *,
        cycles: bool = False,
        history: int = 2,
    ) -> None:
        """Make the next pass begin epoch `number`, after `done` batches. `Epoch` explains the rest."""
        self._earlier, varied = self._left_behind(), self._varied(number)
        self._epoch = Epoch(
            self.reader, varied, done, cursor, cycles=cycles, history=history, devices=self.devices
        )
        self._number, self._is_open = number, True

    def seek(self) -> list[Any]:
        """Go to the open epoch's cursor now. Returns the batch before it, if that was read on the way."""
        self._epoch.seek()
        return self._epoch.last_read_again

    def set_epoch(self, number: int) -> None:
        """As `open_epoch`, but a position that was just loaded for this epoch is kept."""
        if number != self._number or self._epoch.has_begun:
            self.open_epoch(number)

    def follow_sampler(self) -> None:
        """Go to the epoch that a plain loop has given the sampler, but never lose a loaded position."""
        if (told := self.sampler_epoch.take(self.position()[0])) is None:
            return
        epoch, done, _ = self.upcoming()
        # One return to a finished epoch may be a second look. More are a loop that repeats its data.
        self._returns += self._epoch.has_run_out and told == self._number
        if self._returns > 1 and self.loader_id.stage == "train":
            self.reader.warn(
                f"set_epoch({told}) sends it back to the epoch that it has just finished, so the order and "
                "the augmentations repeat. Give each pass its own number. If you mean to repeat them, call "
                "the seeded loader's set_epoch."
            )
        if told != epoch and done and done != length_of(self.reader):
            self.reader.warn(
                f"set_epoch({told}) was called, but the loaded state is from within epoch {epoch}, so this "
                "pass is the rest of that epoch. Start the loop at loader.state_dict()['epoch']."
            )
        else:
            self.set_epoch(told)

    def follow_sampler_between_passes(self) -> None:
        """Call it before the position is saved or copied, which must not move a pass that is under way."""
        if self._epoch.has_run_out or not self._epoch.has_begun:
            self.follow_sampler()

    def tell_sampler(self, epoch: int) -> None:
        """Call the sampler's `set_epoch` under our seeds."""
        if (order := self.reader.order) is not None:
            order.runner.set_epoch(self._varied(epoch))

    def next_pass(self) -> Pass:
        """What `iter(loader)` returns."""
        self.follow_sampler()
        self.sampler_epoch.is_overruled = False
        if self.clock is None and self._epoch.has_begun:
            self.open_epoch(self._number + 1)
        epoch, is_peek = self._epoch, self.is_peeking()
        # The open epoch gets its first pass, and one more whenever a short loader among several runs out.
        is_owners = self._is_open and (not epoch.has_begun or (epoch.has_run_out and not is_peek))
        if self.clock and not is_owners:
            devices = None if is_peek or self.loader_id.stage == "train" else self.devices
            epoch = Epoch(self.reader, self._varied(self.clock()), devices=devices)
        # The lambda refers to this driver, so persistent workers live for as long as a pass does.
        batches = Pass(epoch.next_pass(), lambda: len(self.reader))
        # Evaluation opens no epochs, so each of its passes counts as the owner's.
        if epoch is self._epoch or self.loader_id.stage != "train":
            self._passes.add(batches)
        return batches

    @property
    def has_begun(self) -> bool:
        """Whether a pass over the open epoch has been asked for."""
        return self._epoch.has_begun

    def spare_passes(self) -> None:
        """Keep `end_epoch` from ending the passes so far. They are the user's, who may go on with them."""
        self._passes.clear()

    def end_epoch(self) -> None:
        """End the owner's passes, and their workers unless those are persistent."""
        self._is_open = False
        for batches in list(self._passes):
            batches.close()
        self.reader.on_epoch_end()

    def close(self) -> None:
        self.end_epoch()
        self.reader.close()

    def position(self) -> tuple[int, int | None]:
        """For a driver with no clock: the epoch to go on with, and how many of its batches are done.

        The count is None if the epoch before it has just run out.
        """
        return (self._number + 1, None) if self._epoch.has_run_out else (self._number, self._epoch.count)

    def upcoming(self) -> tuple[int, int, Cursor]:
        """For a driver with no clock: the arguments of `open_epoch` that the next pass would start from."""
        if self._epoch.has_begun:
            return self._number + 1, 0, Cursor()
        return self._number, self._epoch.count, self._epoch.cursor(self._epoch.count)

    def _left_behind(self) -> Cursor:
        return self._epoch.left_behind() if self._epoch.has_begun else self._earlier

    def save(self, done: int | None) -> LoaderState:
        """The state after `done` batches of the open epoch, or after its end if that is None."""
        reader, cursor = self.reader, self._left_behind() if done is None else self._earlier
        if done:
            cursor = dataclasses.replace(self._epoch.cursor(done), previous_position=cursor.previous_position)
        if not stored.is_plain(stored.write(cursor)):
            reader.warn(
                "The dataset's state_dict holds more than tensors, numbers, text, lists and dicts. It is "
                "left out so that the checkpoint loads with weights_only=True, and a resume reads the epoch "
                "again. Let state_dict return only such values."
            )
            cursor = Cursor(fingerprint=cursor.fingerprint)
        return compatibility.describe(reader, reader.complete(cursor).with_checksum())

    def meet(self, saved: LoaderState, *, is_rebuilt: bool = False) -> None:
        """Set the loader up to be read as it was when `saved` was made. Call this before any other use of it.

        `is_rebuilt` says that the uninterrupted run got a new loader at this point too.
        """
        loader, reader = self.original, self.reader
        if isinstance(loader, DataLoader) and torch_private.overrides_iterator(loader):
            # Release 0.1.0 treated each such loader as opaque, and its checkpoints must go on that way.
            was_opaque = saved.is_opaque is not False
            if was_opaque and not (reader.is_opaque or _must_be_sharded(loader, self.loader_id)):
                reader = IterableReader(loader, reader.settings, self.loader_id, reader.warn, is_opaque=True)
                self.reader, self._epoch = reader, Epoch(reader, self._varied(self._number))
        numbers = saved.cursor_of(self.loader_id.rank).sampler_numbers
        if reader.order is not None and not is_rebuilt:
            reader.order.runner.meet(numbers)

    def data_changes(self, saved: LoaderState) -> Iterator[str]:
        return compatibility.data_changes(saved, self.reader)

    def layout_changes(self, saved: LoaderState, *, has_new_batch_size: bool = False) -> Iterator[str]:
        return compatibility.layout_changes(saved, self.reader, has_new_batch_size=has_new_batch_size)

    def continues(self, saved: LoaderState) -> bool:
        """Whether `saved`, a state from within an epoch, is of this loader, judging by its last batch."""
        if any(self.data_changes(saved)) or any(self.layout_changes(saved)):
            return False
        reader, mismatches = self.reader, list[str]()
        if fingerprint := saved.cursor_of(self.loader_id.rank).fingerprint:
            reader.on_mismatch, outer = mismatches.append, reader.on_mismatch
            compatibility.read_again(saved, fingerprint, self.reader, may_be_changed=False)
            reader.on_mismatch = outer
        return not mismatches

    def verify_between_epochs(self, saved: LoaderState, *, may_be_changed: bool) -> None:
        """For a state with no pass under way, report it if the loader seems to remember earlier epochs.

        A resume would have lost that memory. `compatibility.read_again` explains `may_be_changed`.
        """
        loader, cursor, order = self.original, saved.cursor_of(self.loader_id.rank), self.reader.order
        fingerprint = None if cursor.keeps_iterator else cursor.fingerprint
        if fingerprint and order is not None and self.reader.may_remember_passes:
            self._earlier = dataclasses.replace(self._earlier, fingerprint=fingerprint)
            # Other values prove nothing if a custom sampler's `set_epoch` may have changed the dataset, or if
            # what the workers remembered has ended with them.
            may_be_changed |= not (order.runner.is_stock and self.reader.outlives_pass)
            # The batch is read without those before it, and a subclass's `__iter__` may have counted those.
            may_be_changed |= torch_private.overrides(loader, "__iter__")
            compatibility.read_again(saved, fingerprint, self.reader, may_be_changed=may_be_changed)
        is_unknown = not (isinstance(loader, DataLoader) or adapter_for(type(loader)))
        if self.reader.is_opaque and is_unknown and not (cursor.previous_position or has_own_state(loader)):
            compatibility.start_twice(self.reader)

    def expect(
        self, saved: LoaderState, epoch: int, done: int, consumed: Iterable[int], *, cycles: bool
    ) -> None:
        """For a state from within an epoch, have the sampler's next pass compared with the interrupted one.

        `consumed` holds the counts that a sampler which resumes by itself may have been given.
        """
        cursor, order = saved.cursor_of(self.loader_id.rank), self.reader.order
        if order is not None and cursor.first_digest and saved.global_batch_size:
            order.saved_pass = SavedPass(
                self._varied(epoch),
                *place_after(done, length_of(order) if cycles else None),
                cursor.first_digest,
                saved.global_batch_size // (saved.world_size if saved.per_rank else 1),
                step_of(cursor.fingerprint) if compatibility.has_same_batches(saved, self.reader) else None,
                frozenset(consumed),
                lambda: self.reader.on_mismatch(OTHER_ORDER),
            )

    def restore(
        self,
        saved: LoaderState,
        epoch: int,
        *,
        is_reseeded: bool = False,
        is_rebuilt: bool = False,
        is_reread: bool = False,
        verifies: bool = False,
    ) -> Cursor:
        """Leave the dataset as the epochs before `epoch` left it, and return the cursor for `open_epoch`.

        Args:
            is_reseeded: This run has another seed than the saved one.
            is_rebuilt: The uninterrupted run got a new loader at this point too.
            is_reread: The epoch will be read again from its start.
            verifies: Check the last batch of the pass under way against its fingerprint.
        """
        reader, cursor = self.reader, saved.cursor_of(self.loader_id.rank)
        reader.restore(saved)
        fingerprint = cursor.fingerprint if verifies and not cursor.keeps_iterator else None
        # If the batches are cut differently now, the epoch will not come by that batch, so it is read here.
        if fingerprint and not compatibility.has_same_batches(saved, reader):
            compatibility.read_again(saved, fingerprint, reader, may_be_changed=False)
            fingerprint = None
        if is_reread:
            cursor = dataclasses.replace(cursor, cycle=None, offset=None, first_digest=None, within=None)
        if cursor.keeps_iterator:
            reader.warn(
                f"{type(self.original).__name__} reads on from one iterator in each epoch, and a resume "
                "starts a new one. So its order and draws differ from the uninterrupted run's. For an exact "
                "resume, use a plain DataLoader with persistent_workers=True."
            )
        # Starting each earlier pass again repeats the changes that it made, such as a shuffle in place.
        for earlier in range(self.loader_id.first_epoch, epoch) if cursor.remembers else ():
            self._read_one(PassPlan(earlier))
        previous = cursor.previous_position
        if previous and (is_reseeded or any(self.layout_changes(saved))):
            reader.warn(
                "It went on from epoch to epoch, but at this seed or layout it starts afresh. To keep the "
                "dataset's place, resume with the checkpoint's seed, ranks, workers and batch size."
            )
        elif previous and not is_rebuilt:
            # A cursor in a later pass, or the loader's own state, already includes the previous epoch's
            # position.
            is_own = isinstance(cursor.within, SubclassCursor) and cursor.within.own is not None
            if not ((cursor.cycle or is_own) and reader.can_skip(cursor.within)):
                self._read_one(PassPlan(previous.epoch, previous.cycle, previous.offset, previous.within))
            self._earlier = dataclasses.replace(self._earlier, previous_position=previous)
            self._epoch = Epoch(reader, self._varied(self._number))
        position = cursor.cycle, cursor.offset, cursor.first_digest, cursor.within
        return Cursor(*position, fingerprint=fingerprint)

    def _read_one(self, plan: PassPlan) -> None:
        """Read one batch again and drop it, for the effect that reading has on the dataset."""
        batch, _ = next(self.reader.read(plan), (None, None))
        if type(batch) is Failed:
            raise batch.error
