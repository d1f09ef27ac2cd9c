"""Streaming Hugging Face datasets shuffle before they shard, and their state leaves the buffer out."""

from typing import Any

from lightning_seeds.generators.registry import register_adapter


def _check_shuffle(stage: Any) -> str | None:
    generator = vars(stage).get("generator")
    entropy = generator and generator.bit_generator.seed_seq.entropy
    if isinstance(entropy, int) and entropy >= 2**64:
        return (
            "built with no seed, so datasets has already ordered its shards from OS entropy. Runs will "
            "differ, and ranks can lose rows. Pass any fixed seed, as in shuffle(seed=0)."
        )
    return None


register_adapter(
    "datasets._BaseExamplesIterable",
    prepare=_check_shuffle,
    scope={"generator": "shared"},
    replay=True,
    versions=("3", "6"),
)
