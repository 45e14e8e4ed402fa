"""Trainers from fairscale's time, whose files need only a name, the place of the weights, and a word of advice."""

from compat.checkpoint.trainers.trainer import Trainer

TRAINERS = [
    Trainer(
        name="mmf",
        recognise=lambda tree: {"model", "current_iteration", "config"} <= tree.keys(),
        weights_at=("model",),
        without_fairscale="mmf reads this file as it is: set optimizer.enable_state_sharding to false.",
    ),
    Trainer(
        name="espnet",
        recognise=lambda tree: {"model", "optimizers", "reporter"} <= tree.keys(),
        weights_at=("model",),
        without_fairscale="espnet reads this file as it is: pass --sharded_ddp false.",
    ),
    Trainer(
        name="ParlAI",
        recognise=lambda tree: {"model", "optimizer_type"} <= tree.keys(),
        weights_at=("model",),
    ),
    Trainer(
        name="stoke",
        recognise=lambda tree: "stoke_status" in tree,
        weights_at=("model_state_dict",),
    ),
]
