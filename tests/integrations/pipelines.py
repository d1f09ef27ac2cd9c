"""One pipeline for each library. A sample is its index, then numbers that the library's draws decide."""

import io
import tarfile
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from tests.data import row

SIZE = 48
IMAGE = np.random.default_rng(0).random((24, 24, 3), dtype=np.float32)
WEIGHTS = np.random.default_rng(1).random(4096)


def signature(array):
    values = np.asarray(array, dtype=np.float64).ravel()
    return [float(values @ WEIGHTS[: len(values)])]


class Images(Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return row(index, signature(self.transform(IMAGE)))


def mapped(transform, cls=DataLoader):
    return lambda **options: cls(Images(transform), shuffle=True, **options)


def albumentations(seed=None):
    import albumentations as A

    pipeline = A.Compose(
        [A.HorizontalFlip(), A.OneOf([A.GaussNoise(p=1), A.MultiplicativeNoise(p=1)], p=1)], seed=seed
    )
    return mapped(lambda image: pipeline(image=image)["image"])


def monai(compose=False, own_loader=False):
    import monai.data
    import monai.transforms as T

    noise, flip = T.RandGaussianNoised("x", prob=1), T.RandFlipd("x")
    transform = T.Compose([noise, flip]) if compose else None

    class Volumes(Images):
        def __init__(self):
            self.transform, self.bare = transform, None if compose else [noise, flip]

        def __getitem__(self, index):
            data = {"x": torch.from_numpy(IMAGE)}
            data = self.transform(data) if compose else flip(noise(data))
            return row(index, signature(data["x"]))

    cls = monai.data.DataLoader if own_loader else DataLoader
    return lambda **options: cls(Volumes(), shuffle=True, **options)


def torchvision():
    from torchvision.transforms import v2

    return mapped(
        v2.Compose([v2.ToImage(), v2.RandomResizedCrop(16), v2.ColorJitter(0.4, 0.4), v2.GaussianNoise()])
    )


def opencv():
    import cv2

    return mapped(lambda image: cv2.randu(np.empty(8), 0, 1))


def scipy():
    from scipy import stats

    frozen = stats.norm()
    return mapped(lambda image: frozen.rvs(3))


def numba():
    import random

    import numba

    @numba.njit
    def jitter():
        return np.array([np.random.random(), random.random()])

    jitter()
    return mapped(lambda image: jitter())


class AddNoise:
    def __init__(self):
        self.rng = np.random.default_rng()

    def __call__(self, index):
        return row(int(index), [self.rng.random()])


def stack(samples):
    return torch.stack([sample["row"] for sample in samples])


def huggingface_map():
    import datasets

    noise, dataset = AddNoise(), datasets.Dataset.from_dict({"index": range(SIZE)})
    dataset.set_transform(lambda batch: {"row": [noise(index) for index in batch["index"]]})
    return lambda **options: DataLoader(dataset, shuffle=True, collate_fn=stack, **options)


def huggingface_streaming():
    import datasets
    from datasets.distributed import split_dataset_by_node

    def build(**options):
        noise = AddNoise()
        dataset = datasets.Dataset.from_dict({"index": range(SIZE)}).to_iterable_dataset(num_shards=8)
        dataset = dataset.shuffle(seed=0, buffer_size=4, max_buffer_input_shards=1)
        dataset = dataset.map(lambda sample: {"row": noise(sample["index"])})
        if torch.distributed.is_initialized():
            dataset = split_dataset_by_node(
                dataset, torch.distributed.get_rank(), torch.distributed.get_world_size()
            )
        return DataLoader(dataset, collate_fn=stack, **options)

    return build


def mlm_collator(seed=None):
    import tokenizers
    import transformers

    vocabulary = {word: number for number, word in enumerate(["[PAD]", "[MASK]", *map(str, range(500))])}
    model = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[PAD]"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=model, pad_token="[PAD]", mask_token="[MASK]"
    )
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.5, seed=seed)

    def collate(indices):
        masked = collator([{"input_ids": list(range(2, 130))} for _ in indices])["input_ids"]
        return torch.stack([row(index, signature(ids)) for index, ids in zip(indices, masked, strict=True)])

    return lambda **options: DataLoader(range(SIZE), shuffle=True, collate_fn=collate, **options)


def write_shards():
    for shard in range(8):
        with tarfile.open(f"shard-{shard}.tar", "w") as archive:
            for index in range(shard, SIZE, 8):
                member = tarfile.TarInfo(f"{index}.cls")
                member.size = len(content := str(index).encode())
                archive.addfile(member, io.BytesIO(content))
    return [f"shard-{shard}.tar" for shard in range(8)]


def webdataset(shuffle_first=False):
    import webdataset as wds

    urls, noise = write_shards(), AddNoise()
    if shuffle_first:
        stages = [wds.SimpleShardList(urls), wds.shuffle(8), wds.split_by_node, wds.split_by_worker]
        dataset = wds.DataPipeline(
            *stages, wds.tarfile_to_samples(), wds.detshuffle(6), wds.map(lambda s: noise(s["cls"]))
        )
    else:
        dataset = wds.WebDataset(urls, shardshuffle=4, nodesplitter=wds.split_by_node)
        dataset = dataset.shuffle(6).map(lambda sample: noise(sample["cls"]))
    return lambda **options: DataLoader(dataset, **options)


def litdata():
    import litdata
    from litdata.streaming.cache import Cache

    folder = str(Path("chunks").resolve())
    if not Path(folder).exists():
        Path(folder).mkdir()
        cache = Cache(folder, chunk_size=4)
        for index in range(SIZE):
            cache[index] = index
        cache.done()
        cache.merge()

    def build(**options):
        dataset = litdata.StreamingDataset(folder, shuffle=True, transform=AddNoise())
        return litdata.StreamingDataLoader(dataset, **options)

    return build


def kornia():
    import kornia.augmentation as K

    return K.AugmentationSequential(K.RandomAffine(30, p=1), K.RandomGaussianNoise(p=1))


def timm_mixup():
    from timm.data import Mixup

    mixup = Mixup(mixup_alpha=1, mode="elem", num_classes=SIZE)
    return lambda images: mixup(
        images * torch.arange(1, len(images) + 1)[:, None, None, None], torch.arange(len(images))
    )[0]
