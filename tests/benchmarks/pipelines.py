"""What the benchmarks load, and the peers that they are measured against."""

import io
import random

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset
from torchvision.transforms import v2


class Trivial(Dataset):
    def __init__(self, size, held=()):
        self.size, self.held = size, list(held)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return index


class Floor(Trivial):
    """The three direct calls."""

    def __getitem__(self, index):
        random.seed(index)
        np.random.seed(index)
        torch.default_generator.manual_seed(index)
        return index


class Drawing(Trivial):
    """From torch alone, or from all three global generators."""

    def __init__(self, size, *, from_all):
        super().__init__(size)
        self.from_all, self.out = from_all, torch.zeros(())

    def __getitem__(self, index):
        if self.from_all:
            random.random(), np.random.random()
        self.out.uniform_()
        return index


class DrawingFloor(Drawing):
    """The first draw after a seed refills the generator's words, so it costs more too."""

    def __getitem__(self, index):
        random.seed(index)
        np.random.seed(index)
        torch.default_generator.manual_seed(index)
        return Drawing.__getitem__(self, index)


class UsualRecipe(Trivial):
    def __getitem__(self, index):
        random.seed(index)
        np.random.seed(index)
        torch.manual_seed(index)
        return index


class Masked(Trivial):
    def __init__(self, size):
        super().__init__(size, [np.random.RandomState()])

    def __getitem__(self, index):
        return self.held[0].random()


class Cifar(Trivial):
    def __init__(self, size):
        super().__init__(size)
        self.images = np.random.default_rng(0).integers(256, size=(size, 32, 32, 3), dtype=np.uint8)
        self.transform = v2.Compose(
            [v2.RandomCrop(32, padding=4), v2.RandomHorizontalFlip(), *to_normalised()]
        )

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.images[index])), index


class Jpegs(Trivial):
    def __init__(self, size):
        super().__init__(size)
        coarse = np.random.default_rng(0).integers(256, size=(94, 125, 3), dtype=np.uint8)
        Image.fromarray(coarse).resize((500, 375)).save(file := io.BytesIO(), "JPEG", quality=90)
        self.jpeg = file.getvalue()
        self.transform = v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), *to_normalised()])

    def __getitem__(self, index):
        return self.transform(Image.open(io.BytesIO(self.jpeg)).convert("RGB")), index


def to_normalised():
    return v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5] * 3, [0.25] * 3)


def grain(size, seeded):
    import grain

    dataset = grain.MapDataset.range(size).seed(0).shuffle()
    dataset = dataset.random_map(lambda index, rng: index) if seeded else dataset.map(lambda index: index)
    return dataset.batch(256).to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))


class Tokens(torch.utils.data.IterableDataset):
    """Texts that are cheap to read, so that all else shows."""

    def __init__(self, size):
        self.size = size

    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        for number in range(info.id, self.size, info.num_workers):
            yield torch.tensor(list((f"document {number} " * (8 + number % 8)).encode()))


def pad(rows):
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
