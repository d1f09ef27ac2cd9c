"""The adapter for LISBET. Its endless datasets never shard, so each worker needs its own draws from `g`."""

from lightning_seeds.generators.registry import register_adapter

for _task in ("SocialBehavior", "GroupConsistency", "TemporalOrder", "TemporalShift", "TemporalWarp"):
    register_adapter(f"lisbet.{_task}Dataset", scope={"g": "worker"}, versions=("0.4", "0.5"))
