"""Small models as people write them, each with its own kind of draws. None knows of the plugin."""

import hashlib

import lightning.pytorch as L
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset

from tests import kit


class Images(Dataset):
    def __init__(self, size=50):
        source = torch.Generator().manual_seed(0)
        self.images = torch.rand(size, 3, 8, 8, generator=source)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.images[index] + 0.1 * torch.randn(3, 8, 8), index % 4


class Base(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = self.build()

    def train_dataloader(self):
        return DataLoader(Images(), batch_size=3, shuffle=True)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01, eps=1e-3)
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, 0.01, total_steps=self.trainer.estimated_stepping_batches
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


class Transformer(Base):
    def build(self):
        layer = nn.TransformerEncoderLayer(64, 4, 32, dropout=0.2, batch_first=True)
        return nn.Sequential(nn.Flatten(2), layer, nn.Flatten(), nn.Linear(192, 4))


class BatchNorm(Base):
    def build(self):
        convolution = nn.Conv2d(3, 5, 3, bias=False).to(memory_format=torch.channels_last)
        return nn.Sequential(convolution, nn.BatchNorm2d(5), nn.ReLU(), nn.Flatten(), nn.Linear(180, 4))


class Checkpointed(Base):
    def build(self):
        return nn.Sequential(nn.Linear(192, 16), nn.Dropout(0.5), nn.Linear(16, 16), nn.Dropout(0.5))

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(checkpoint(self.net, batch[0].flatten(1), use_reentrant=False), batch[1])


class Diffusion(Base):
    """With an average of the weights in buffers, as latent-diffusion keeps it."""

    def build(self):
        net = nn.Conv2d(3, 3, 3, padding=1)
        self.register_buffer("average", net.weight.detach().clone())
        return net

    def training_step(self, batch, batch_idx):
        clean, noise = batch[0], torch.randn_like(batch[0])
        level = torch.randint(1, 100, (len(clean), 1, 1, 1), device=self.device) / 100
        return F.mse_loss(self.net(level.sqrt() * noise + (1 - level).sqrt() * clean), noise)

    def on_train_batch_end(self, *args, **kwargs):
        self.average.lerp_(self.net.weight.detach(), 0.3)


class Experts(Base):
    """Each step uses one expert, so some have no gradient on any rank."""

    def build(self):
        return nn.ModuleList(nn.Linear(192, 4) for _ in range(9))

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.net[int(torch.randint(9, ()))](batch[0].flatten(1)), batch[1])


class Codebook(Base):
    """Its forward reads a buffer and replaces it, as vector quantisers do."""

    def build(self):
        self.register_buffer("centre", torch.zeros(192))
        return nn.Linear(192, 4)

    def training_step(self, batch, batch_idx):
        rows = batch[0].flatten(1)
        loss = F.cross_entropy(self.net(rows - self.centre), batch[1])
        self.centre = 0.5 * self.centre + 0.5 * rows.mean(0)
        return loss


class MaskedLanguage(Base):
    def build(self):
        return nn.Sequential(nn.Embedding(30, 8), nn.Dropout(0.1), nn.Linear(8, 30))

    def train_dataloader(self):
        from tokenizers import Tokenizer, models
        from transformers import DataCollatorForLanguageModeling, PreTrainedTokenizerFast

        words = {word: n for n, word in enumerate(["[PAD]", "[MASK]", *map(str, range(28))])}
        tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=Tokenizer(models.WordLevel(words, "[PAD]")),
            pad_token="[PAD]",
            mask_token="[MASK]",
        )
        texts = [{"input_ids": [2 + (row * n) % 28 for n in range(12 + row % 5)]} for row in range(50)]
        collator = DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.5)
        return DataLoader(texts, batch_size=3, shuffle=True, collate_fn=collator)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.net(batch["input_ids"]).transpose(1, 2), batch["labels"])


class Kornia(BatchNorm):
    def __init__(self):
        import kornia.augmentation as K

        super().__init__()
        self.augment = nn.Sequential(K.RandomHorizontalFlip(), K.RandomAffine(30.0), K.RandomErasing())

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return self.augment(batch[0]), batch[1]


def tensors_of(module):
    """The weights, the buffers and the optimizer's state."""
    moments = module.trainer.optimizers[0].state_dict()["state"]
    named = {f"{n}.{key}": value for n, state in moments.items() for key, value in state.items()}
    named |= module.state_dict()
    return {k: v.detach().double().cpu().numpy() for k, v in named.items() if isinstance(v, torch.Tensor)}


def fingerprint(tensors):
    return hashlib.sha256(b"".join(tensors[name].tobytes() for name in sorted(tensors))).hexdigest()


def distance(a, b):
    return max(float(abs(a[name] - b[name]).max()) for name in a) if a.keys() == b.keys() else float("inf")


def train(model, plugin, ckpt=None, **options):
    L.seed_everything(1, verbose=False)
    module = model()
    kit.trainer(plugin, **{"gradient_clip_val": 0.5, **options}).fit(module, ckpt_path=ckpt)
    return tensors_of(module)


def exact(size):
    return {"logical_ranks": size, "exact_weights": True}
