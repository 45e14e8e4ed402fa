"""All that the converter takes for granted about names and sizes, each item with where it comes from.

These only suggest. What a file records about itself decides, and a new item needs a framework that writes it.
"""

import re


def _words(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


def _label(anywhere: str, alone: str) -> re.Pattern[str]:
    """A label before a number in a path. Those in `alone` are so short that they must start a word."""
    return re.compile(rf"({anywhere}|(^|[^a-z])({alone}))[-_.= ]*$")


# The names of files

HIDDEN = (".", "__MACOSX")  # Unix, and the zip files that macOS makes
SYSTEM_FOLDER = "lost+found"  # at the top of a Unix disk, where only root may list it
LEFTOVER_SUFFIXES = (
    *(".bak", ".old", ".orig", "~"),  # editors, patch and people
    *(".crdownload", ".lock", ".partial", ".tmp"),  # browsers, huggingface_hub, rclone and atomic savers
    *(".md5", ".sha256"),  # checksums of published weights
)
CHECKPOINT_SUFFIX = _words(
    r"\.(pth?|pth\.tar)$",  # torch's own examples
    r"\.ckpt$",  # Lightning and mmf
    r"\.th$",  # allennlp
    r"\.torch$",  # VISSL
    r"\.(optim|pt\.\d+)$",  # scripts that append a role or a rank
    r"\.(safetensors|index\.json)$",  # transformers
    r"^(__\d+)?\.metadata$",  # torch.distributed.checkpoint
)
CHECKPOINT_WORD = _words(
    "optim|model|weight|state|checkpoint|ckpt",  # nearly every script
    "meta|shard|rank",  # scripts that save FSDP's local state
    "consolidated",  # Meta's Llama
)
METADATA_FILE = _words(r"meta.*\.(json|pkl|pickle)$")  # scripts that dump local_metadata_dict()
OPTIMIZER_FILE = _words(
    "optim|(^|[^a-z])opt",  # transformers, LLaMA2-Accessory and most scripts
    r"train(er|ing)[^/]*\.(pth?|th|ckpt)$",  # allennlp's training_state
)
SURE_OPTIMIZER_FILE = _words(
    "^(?!.*model_optim).*optim",  # but Megatron's model_optim_rng.pt has the weights
    "^training_state",  # allennlp
)
DIFFERENCE_FILE = _words("model-diff")  # LLaMA2-Accessory
SIDE_FILE = _words(
    "(?:lr[-_]?)?scheduler|(?:grad[-_]?)?scaler",  # transformers
    "extra_state(?=_world_size_)",  # verl
)

# What the number after a label counts.
PART_LABEL = _label("model_part|[mt]p_rank", "tp|mp|consolidated")  # metaseq; Megatron; scripts; Meta's Llama
RANK_LABEL = _label("rank|shard|worker|replica", "gpu|proc|process|dp|w|r")  # fairseq and VISSL; allennlp's w; scripts
TOTAL_LABEL = _label("world_size|worldsize", "of|ws")  # verl; LLaMA2-Accessory and transformers
NODE_LABEL = _label("machine", "node|host")  # scripts that save on each machine's disk
# Lightning's epoch, step, version and v; VISSL's phase and iteration; allennlp's e and b; scripts' seeds and dtypes.
STEP_LABEL = _label("epoch|steps?|iteration|updates?|version", "iter|it|ep|phase|seed|run|e|b|v|fp|bf")
# `run_tp2/` and `lora_r16.pt` name a setting. Only these labels mean a rank or a part in a name that stands alone.
PLAIN_LABEL = _label("rank|shard|model_part", "consolidated")  # fairseq, metaseq, VISSL and Meta's Llama
PLAIN_PART_LABEL = _label("model_part|[mt]p_rank", "consolidated")  # metaseq; Megatron; Meta's Llama
PART_FOLDER = _words(r"consolidated\.[0-9]+")  # Llama 3.1 405B, whose files in it divide the part's keys
STEP_FOLDER = _words("(step|epoch|iter|iteration|checkpoint|ckpt)[-_=]?[0-9]+$")  # transformers, torchtitan and scripts
PLAIN_FOLDER = _words("([mt]p_)?rank[-_]?[0-9]+")  # Megatron
# The step in a checkpoint's name. Without a separator, fairseq's checkpoint3.pt counts epochs.
STEP_IN_NAME = _words(
    r"(?:steps?|updates?|(?<![a-z])iter(?:ation)?)[-_=. ]?([0-9]+)",  # Lightning, verl, VISSL and Megatron
    r"(?:^|(?:checkpoint|ckpt|model)[-_])(?:[0-9]+_(?=[1-9]))?([0-9]+)(?![^-_.])",  # transformers, dinov2, fairseq
)

# Words that say what a file holds, and not which checkpoint it belongs to.
ROLE_WORD = re.compile(
    "optim(i[sz]er)?s?|opt|osd|adamw?|sgd|moments|oss|inner"  # scripts' optimizer files
    "|meta(data)?|layout|info|json|pkl|pickle"  # scripts' shard metadata
    "|models?|weights?|params?|net|local|sharded|shards?|ranks?|full|fsdp|dict|of|r"  # scripts' weights
    "|states?|training|w|th"  # allennlp
    "|pytorch|bin|safetensors|index|lr|(lr|grad)?(scheduler|scaler)|grad|trainer"  # transformers
    "|extra|other"  # verl; LLaMA2-Accessory
    "|checkpoints?|ckpt|pth?|torch|tar"  # fairseq, Lightning, VISSL and torch's own examples
)

# The keys in a file

NOT_A_MODEL = _words(
    "criteri",  # fairseq
    "^loss",  # VISSL
    "scaler|schedul",  # every trainer
    "(^|_)rng|random",  # metaseq and transformers
    "callback|metric|^loops$|hyper_param",  # Lightning
)
MODEL_KEYS = ("model", "state_dict", "weights")  # fairseq; Lightning; allennlp
AVERAGED_MODEL = _words("(^|[^a-z])(ema|swa|avg|average|averaged)([^a-z]|$)")  # fairseq, VISSL and torch's swa_utils
# A list under another name may hold several models of one rank.
LIST_OF_RANKS = _words(r"shard|rank|local|gather|^\.$")  # scripts that feed consolidate_shard_weights
PROGRESS = _words(
    "(^|_)(steps?|epochs?)(_|$)",  # Lightning and transformers
    "(^|_)updates?(_|$)",  # fairseq and mmf
    "(^|_)(iters?|iterations?|phase_idx)(_|$)|^it$",  # VISSL and scripts
)
STEP_KEYS = (
    *("global_step", "num_updates"),  # Lightning and transformers; fairseq and mmf
    *("step", "iteration", "iter", "iter_num"),  # dinov2, VISSL and scripts
)
NOT_PROGRESS = _words("^(cfg|config|args|hparams)$|hyper_param|schedul|scaler|best")  # steps there are other steps
PER_RANK = _words(
    "(^|_)in(_|$)|iterator",  # fairseq's iterations_in_epoch and train_iterator
    "(^|_)(per|local|rank|time)(_|$)|loader|sampler|data",  # scripts
)
NO_WEIGHT = _words("(^|_)(loss|best|acc|accuracy|rng)(_|$)")  # what scripts put into a state dict itself
RUN_KEYS = {"run", "run_id", "run_name", "experiment", "experiment_id", "job_id", "uuid"}  # scripts and trackers
RANK_KEYS = {"rank", "global_rank"}  # scripts

# The names of tensors

WRAPPER_PREFIXES = (
    "module",  # ShardedDataParallel and DistributedDataParallel
    "_module",  # Lightning's wrapper
    "_orig_mod",  # torch.compile
)
TORCH_WRAPPER_CHILDREN = ("_orig_mod", "_checkpoint_wrapped_module")  # torch.compile; torch's checkpoint_wrapper
TORCH_FLAT_KEYS = ("_flat_param", "flat_param")  # torch's first FSDP, and its early releases
RESERVED_PREFIXES = ("_orig_mod",)  # torch.compile; no model has a child of this name
PARAMETER_ENDINGS = ("weight", "bias")  # torch.nn
BUFFER_NAMES = {
    *("running_mean", "running_var", "num_batches_tracked"),  # torch's batch norm
    "inv_freq",  # transformers' rotary embeddings
    *("_float_tensor", "version"),  # fairseq
}
MATRIX_MODULE = re.compile(
    r"(^|\.)(embed_tokens|wte|lm_head|word_embeddings|tok_embeddings"  # transformers, Megatron and Meta's Llama
    r"|(q|k|v|o|out|qkv|gate|up|down)_proj)$"  # transformers and fairseq
)
TIED_WEIGHT = _words(r"(embed\w*|wte|shared|lm_head|output|output_projection|decoder|head)\.weight$")  # language models
INPUT_EMBEDDING = _words(r"(embed(?!_out)\w*|wte|shared)\.weight$")  # those of them that are no head
ADAPTER = _words(
    r"(^|[._])(lora|loha|lokr|ia3|vera|oft|boft|hada)([._]|$)",  # peft, LLaMA2-Accessory and torchtune
    r"(^|[._])((vb|rand)lora_|lora[ab]([._]|$))",  # peft; scripts
)
OFTEN_SHARED_MODULE = re.compile(
    r"(^|\.)(embed_tokens"  # fairseq
    r"|wte|lm_head"  # transformers
    r"|(word_|tok_|token_)?embed(dings?)?)$"  # Megatron, Meta's Llama and scripts
)

# How far copies of a weight may differ and pass with a notice, as a fraction of the largest value

REPLICA_DRIFT = 0.01  # DistributedDataParallel: replicas that all-reduce their gradients stay far closer
PART_DRIFT = 0.1  # Meta's Llama 3 70B: the parts' norms differ by about 1e-2
LIVE_DRIFT = 0.1  # `save` compares only a few values of each copy, and unrelated values never come this close
LIVE_NOISE = 1e-3  # a parameter whose gradient is only rounding stays near zero, and drifts by all of its size

# How much of a model's elements one file's optimizer state has to cover

WHOLE_STATE_OF_ONE_RANK = 0.9  # FSDP: with less, flat state is a shard, since two ranks have half each
WHOLE_STATE_OF_A_REPLICA = 0.75  # OSS: with more on every rank, the files cannot be shares of a partition
