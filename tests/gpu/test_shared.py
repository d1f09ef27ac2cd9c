"""Real ranks that share a GPU run what logical ranks cannot."""

import torch
from torch.nn import functional as F

from tests.examples.kit import fingerprints, run
from tests.gpu.kit import gpu_options, on_gpu
from tests.logical import workloads as W
from tests.logical.test_weights import saver


def test_the_recipe_gathers_syncs_and_resumes_on_any_number_of_gpus():
    """With one GPU in the machine, this shows only the resume."""
    [count] = on_gpu(torch.cuda.device_count)

    def weights(gpus, *arguments):
        return fingerprints(run("shared_gpus", "--gpus", str(gpus), *arguments, ranks=4))

    assert weights(1) == weights(min(count, 4), "--resume", "shared_gpus/step=5.ckpt")


class GAN(W.Base):
    def build(self):
        self.automatic_optimization = False
        return torch.nn.ModuleList([torch.nn.Linear(8, 192), torch.nn.Linear(192, 1)])

    def training_step(self, batch, batch_idx):
        (make, judge), real = self.net, batch[0].flatten(1)
        fake = make(torch.randn(len(real), 8, device=self.device))
        losses = (lambda: -judge(fake), lambda: judge(fake.detach()) - judge(real))
        for optimizer, loss in zip(self.optimizers(), losses, strict=True):
            optimizer.zero_grad()
            self.manual_backward(F.softplus(loss()).mean())
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters(), 0.01) for part in self.net]


def test_a_gan_resumes():
    def job(ckpt=None, **options):
        options |= gpu_options(find_unused_parameters=True)
        return W.fingerprint(W.train(GAN, True, ckpt, gradient_clip_val=None, **options))

    whole = on_gpu(lambda: job(callbacks=[saver(4)]), 2)
    assert on_gpu(lambda: job("saved/step=4.ckpt"), 2) == whole == [whole[0]] * 2
