"""Trainers that shard with torch's own FSDP. Each arrangement is that of the trainer's source."""

import functools

from compat.checkpoint.trainers.trainer import Arrangement, Trainer

_DCP = r"(__\d+)?\.metadata"
_HUB_WEIGHTS = r"(model\.safetensors|pytorch_model\.bin)(\.index\.json)?"


def _of_verl(kind: str) -> str:
    return rf"{kind}_world_size_\d+_rank_\d+\.pt"


def _of_accelerate(mark: str, state: dict[str, str]) -> tuple[Arrangement, ...]:
    """FSDP's sharded state, its full state, and a plain model. transformers saves FSDP through accelerate."""
    arrangement = functools.partial(
        Arrangement,
        mark=mark,
        optimizer=r"optimizer\.(bin|pt)",
        state=state,
        further_models=r"(pytorch_)?model(_fsdp)?_[1-9]\d*(\.safetensors|\.bin)?",
        further_optimizers=r"optimizer_[1-9]\d*(\.bin)?",
    )
    return (
        arrangement(weights=f"pytorch_model_fsdp_0/{_DCP}", optimizer=f"optimizer_0/{_DCP}", copies=_HUB_WEIGHTS),
        arrangement(weights=r"pytorch_model_fsdp\.bin", copies=_HUB_WEIGHTS),
        arrangement(weights=_HUB_WEIGHTS),
    )


def _of_fairseq2(kind: str) -> str:
    return rf"{kind}/pp_(?P<piece>\d+)/tp_(?P<part>\d+)/sdp_(?P<rank>\d+)\.pt"


TRAINERS = [
    Trainer(
        name="verl",
        folders=(
            Arrangement(
                weights=_of_verl("model"),
                optimizer=_of_verl("optim"),
                state={"extra_state": _of_verl("extra_state")},
                side_folder="huggingface",
            ),
        ),
        optimizes_in_order=True,
    ),
    Trainer(
        name="torchtitan",
        recognise=lambda tree: isinstance(tree.get("train_state"), dict) and "step" in tree["train_state"],
    ),
    Trainer(
        name="fairseq2",
        folders=(
            Arrangement(
                weights=_of_fairseq2("model"),
                optimizer=_of_fairseq2("optimizer"),
                state={"trainer": r"trainer/rank_\d+\.pt"},
                every_rank=r"trainer/rank_\d+\.pt",
                every_data_rank=r"data_reader/dp_\d+\.pt",
                cuts_rows=True,
            ),
            # A slice that was renamed in its folder.
            Arrangement(weights=r"tp_\d+/[\w .-]*sdp_(?P<rank>\d\d+)( [\w ()-]*)?\.pt", cuts_rows=True),
            # The same slices, taken out of their folders.
            Arrangement(weights=r"([\w ]* )?sdp_(?P<rank>\d\d+)( [\w ()-]*)?\.pt", cuts_rows=True),
        ),
        recognise=lambda tree: tree.get("fs2") is True,  # until 0.4, in one file
        weights_at=("model",),
        optimizes_in_order=True,
    ),
    Trainer(
        name="Lightning",
        folders=(Arrangement(weights=_DCP, mark=r"meta\.pt", state={"(meta.pt)": r"meta\.pt"}),),
        recognise=lambda tree: "pytorch-lightning_version" in tree,
        weights_at=("state_dict",),
        without_fairscale='Lightning reads this file as it is: change strategy="ddp_sharded" to strategy="ddp".',
    ),
    Trainer(
        name="transformers' Trainer",
        folders=_of_accelerate(
            r"trainer_state\.json",
            {"scheduler": r"scheduler\.pt", "scaler": r"scaler\.pt", "trainer_state": r"trainer_state\.json"},
        ),
    ),
    Trainer(
        name="accelerate",
        folders=_of_accelerate(
            r"random_states_\d+\.pkl",
            {
                "scheduler": r"scheduler\.bin",
                "scaler": r"scaler\.pt",
                "random_states": r"random_states_0\.pkl",
                **{f"scheduler_{number}": rf"scheduler_{number}\.bin" for number in range(1, 10)},
                **{f"custom_checkpoint_{number}": rf"custom_checkpoint_{number}\.pkl" for number in range(10)},
            },
        ),
    ),
]
