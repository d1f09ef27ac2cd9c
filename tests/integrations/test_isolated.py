"""`isolated` within the libraries' own pipelines."""

import albumentations as A
import kornia.augmentation as K
import monai.transforms as M
import numpy as np
import pytest
import torch
from fastmri.data.subsample import RandomMaskFunc
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2

from lightning_seeds import isolated, seed_loader
from tests.data import all_distinct

IMAGE = np.linspace(0, 1, 3 * 16 * 16, dtype=np.float32).reshape(3, 16, 16)


class Applying(Dataset):
    def __init__(self, transform, call):
        self.transform, self.call = transform, call

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return np.asarray(self.call(self.transform)).tobytes()


def outputs(transform, call, workers=0):
    return list(seed_loader(DataLoader(Applying(transform, call), None, num_workers=workers), 1))


# Each library's Compose, a transform that never fires, one that adds noise, and how to call them.
LIBRARIES = {
    "torchvision": (
        v2.Compose,
        lambda: v2.RandomHorizontalFlip(0),
        v2.GaussianNoise,
        lambda transform: transform(torch.tensor(IMAGE)),
    ),
    "albumentations": (
        A.Compose,
        lambda: A.HorizontalFlip(p=0),
        lambda: A.GaussNoise(p=1),
        lambda transform: transform(image=IMAGE.T.copy())["image"],
    ),
    "monai": (
        M.Compose,
        lambda: M.RandFlip(0),
        lambda: M.RandGaussianNoise(1),
        lambda transform: transform(IMAGE),
    ),
}


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_transform_that_never_fires_changes_nothing(library):
    compose, idle, noise, call = LIBRARIES[library]
    before = outputs(compose([noise()]), call)
    assert outputs(compose([idle(), noise()]), call) != before
    assert outputs(compose([isolated(idle(), "flip"), noise()]), call) == before


@pytest.mark.parametrize("library", LIBRARIES)
def test_an_isolated_transform_draws_alike_wherever_it_stands(library):
    compose, idle, noise, call = LIBRARIES[library]
    before = outputs(compose([isolated(noise(), "noise")]), call)
    assert all_distinct(before)
    assert outputs(compose([idle(), isolated(noise(), "noise")]), call, workers=2) == before


def test_kornia_still_moves_the_mask_with_the_image():
    image = torch.tensor(IMAGE)[None, :1]
    pipeline = K.AugmentationSequential(
        isolated(K.RandomHorizontalFlip(p=1), "flip"), data_keys=["input", "mask"]
    )
    flipped = torch.cat([image.flip(-1)] * 2).numpy().tobytes()
    assert set(outputs(pipeline, lambda both: torch.cat(both(image, image)))) == {flipped}


def test_monai_still_inverts_it():
    pipeline = M.Compose([isolated(M.RandRotate90(1), "turn")])
    assert IMAGE.tobytes() not in outputs(pipeline, lambda turn: turn(IMAGE))
    assert set(outputs(pipeline, lambda turn: turn.inverse(turn(IMAGE)))) == {IMAGE.tobytes()}


def test_a_mask_function_keeps_the_seed_that_it_is_called_with():
    def masks(seed, workers=0):
        function = isolated(RandomMaskFunc([0.08], [4]), "mask")
        return outputs(function, lambda mask: mask((1, 64, 2), None, seed)[0], workers)

    assert all_distinct(masks(None)) and masks(None) == masks(None, workers=2)
    assert set(masks(7)) == {RandomMaskFunc([0.08], [4])((1, 64, 2), None, 7)[0].numpy().tobytes()}
