"""The reader of a map-style dataset: it asks for one batch at a time, by its indices."""

import collections
import dataclasses
from collections.abc import Iterator
from typing import Any

from lightning_seeds.loading.mapped.fetcher import MapFetcher
from lightning_seeds.loading.mapped.sample_seeds import MapRequest
from lightning_seeds.loading.order.indices import Order
from lightning_seeds.loading.order.sharding import Step
from lightning_seeds.loading.passes import Failed
from lightning_seeds.loading.reader import Batches, PassPlan, Reader
from lightning_seeds.loading.state.format import Cursor


class MapReader(Reader):
    """Turns each step of the loader's `Order` into a request for each of its micro-batches."""

    order: Order

    def __post_init__(self) -> None:
        super().__post_init__()
        self.order = Order(self.loader, self.search_context, self.loader_id)
        self.first_digests = self.order.first_digests

    def microbatches(self) -> int:
        return self.order.microbatches()

    def fetcher(self) -> MapFetcher:
        """A new fetcher. It searches the dataset again, as a hook may have changed it since the last pass."""
        loader = self.loader
        return MapFetcher(
            loader.dataset,
            loader.collate_fn,
            self.search_context(),
            self.loader_id,
            batched=loader.batch_sampler is not None,
            per_rank=self.order.per_rank,
        )

    def complete(self, cursor: Cursor) -> Cursor:
        if self.order.runner.is_stock:
            return cursor
        return dataclasses.replace(cursor, sampler_numbers=self.order.runner.first_numbers)

    def read(self, plan: PassPlan) -> Batches:
        where = plan.epoch, plan.cycle, plan.skip
        self.order.predicted_indices, self.order.rows = [], None
        yield from self.read_steps(*where, self.order.steps(*where, self.warn))

    def read_steps(self, epoch: int, cycle: int, first: int, steps: Iterator[Step]) -> Batches:
        """The batches of `steps`, numbered from `first`."""
        sent: collections.deque[tuple[Step, int]] = collections.deque()

        def requests() -> Iterator[MapRequest]:
            for number, step in enumerate(steps, first):
                for micro_batch, (indices, repeats, _) in enumerate(step.each()):
                    sent.append((step, micro_batch))
                    yield MapRequest(epoch, cycle, number, Step(indices, repeats), micro_batch)

        with self._fetching(requests(), (epoch, cycle), self.processes) as results:
            for result in results:
                # If nothing was sent, the result is an exception from the sampler.
                step, micro_batch = sent.popleft() if sent else (None, 0)
                self.order.last_step = step
                if step and self.loader_id.stage == "predict":
                    self.order.predicted_indices.append(step.each()[micro_batch].indices)
                if type(result) is not Failed:
                    self.receive(result)
                yield result if type(result) is Failed else result.batch, None

    def rebuild(self, epoch: int, cycle: int, number: int) -> tuple[list[Any], Any]:
        """The indices and the data of one batch, fetched in this process."""
        step = next(self.order.steps(epoch, cycle, number, self.warn))
        return step.indices, self.fetcher().fetch(MapRequest(epoch, cycle, number, step)).batch
