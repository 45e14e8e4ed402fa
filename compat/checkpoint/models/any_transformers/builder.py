"""Build a model of transformers on the meta device, and tell its names and shapes. This runs in a process of its own.

Each line of stdin is a request in JSON, and gets one line in answer. It imports nothing of compat, and runs no code
that a config names.
"""

import contextlib
import inspect
import json
import os
import sys
from collections import defaultdict
from typing import Any

_LEADS_TO_OTHER_CODE = (
    *("auto_map", "custom_pipelines"),
    *("attn_implementation", "_attn_implementation", "experts_implementation"),
)


def _without_code(entries: Any) -> Any:
    """The config without the entries that would make transformers import or fetch other code."""
    if not isinstance(entries, dict):
        return entries
    return {key: _without_code(value) for key, value in entries.items() if key not in _LEADS_TO_OTHER_CODE}


def _classes(config_class: Any) -> list[str]:
    """The models that take such a config, with the most usual heads first."""
    from transformers.models.auto import modeling_auto

    first = ("CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "SEQUENCE_CLASSIFICATION")
    tables = [name for name in vars(modeling_auto) if name.startswith("MODEL_FOR_") and name.endswith("_MAPPING_NAMES")]
    names: list[str] = []
    for table in (*(f"MODEL_FOR_{head}_MAPPING_NAMES" for head in first), "MODEL_MAPPING_NAMES", *tables):
        listed = getattr(modeling_auto, table).get(config_class.model_type, ())
        names += [listed] if isinstance(listed, str) else listed
    return list(dict.fromkeys(names))


def _names_in_files(model: Any) -> dict[str, list[int]]:
    """The shapes under the names that `save_pretrained` writes. transformers 5 renames and fuses some as it loads."""
    with contextlib.suppress(Exception):  # it is not public, and 4.57 has no need of it
        from transformers.core_model_loading import revert_weight_conversion

        return {
            name: list(tensor.shape) for name, tensor in revert_weight_conversion(model, model.state_dict()).items()
        }
    return {}


def _name_of_weight(model: Any, getter: str) -> str | None:
    with contextlib.suppress(AttributeError, NotImplementedError):
        module = getattr(model, getter)()
        return next((f"{name}.weight" for name, other in model.named_modules() if other is module), None)
    return None


def _described(model: Any) -> dict[str, Any]:
    """The fields of a `Blueprint`."""
    state, same = model.state_dict(), defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        same[id(parameter)].append(name)
    return {
        "shapes": {name: list(tensor.shape) for name, tensor in state.items()},
        "shapes_in_files": _names_in_files(model),
        "ties": [names for names in same.values() if len(names) > 1],
        "computed": [name for name, _ in model.named_buffers(remove_duplicate=False) if name not in state],
        "prefix": model.base_model_prefix,
        "may_lack": list(model._keys_to_ignore_on_load_missing or ()),
        "may_have": list(model._keys_to_ignore_on_load_unexpected or ()),
        "embedding": _name_of_weight(model, "get_input_embeddings"),
        "head": _name_of_weight(model, "get_output_embeddings"),
    }


def _settings(config_class: Any) -> dict[str, Any]:
    """The keys that such a config has, with their defaults where those are plain."""
    settings = dict.fromkeys([*inspect.signature(config_class.__init__).parameters, *config_class.attribute_map])
    with contextlib.suppress(Exception):  # some have no defaults
        for key, value in config_class().to_dict().items():
            settings[key] = value if isinstance(value, int | float | str) else None
    return settings


def answer(entries: dict[str, Any], class_name: str | None) -> dict[str, Any]:
    """The fields of an `Answer`, or the error that transformers raised."""
    try:
        import torch
        import transformers
        from transformers.models.auto.configuration_auto import CONFIG_MAPPING
    except Exception:
        return {"unknown": "transformers is not installed"}
    if entries["model_type"] not in CONFIG_MAPPING:
        return {"unknown": f"transformers {transformers.__version__} does not know the type {entries['model_type']}"}
    try:
        config_class = CONFIG_MAPPING[entries["model_type"]]
        reply: dict[str, Any] = {"classes": _classes(config_class), "settings": _settings(config_class)}
        model_class: Any = getattr(transformers, class_name, None) if class_name else None
        is_model = inspect.isclass(model_class) and issubclass(model_class, transformers.PreTrainedModel)
        if not is_model:
            return reply
        config = config_class.from_dict(_without_code(entries))
        with torch.device("meta"):
            return reply | {"model": _described(model_class._from_config(config))}
    except ImportError as error:
        return {"unknown": f"transformers needs another package for this model ({str(error).strip()[:100]})"}
    except Exception as error:
        return {"error": f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"}


def serve() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever the libraries print is no answer
    for line in sys.stdin:
        print(json.dumps(answer(*json.loads(line))), file=answers, flush=True)


if __name__ == "__main__":
    serve()
