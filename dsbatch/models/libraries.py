"""Models that a job names as `timm:NAME` or `hf:ID`."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from torch import nn

from dsbatch.errors import DsbatchError, did_you_mean, one_line
from dsbatch.factories import is_function
from dsbatch.models.config_sizes import check_model_sizes

_CLASSIFIERS = ("ForSequenceClassification", "ForTokenClassification")


def is_library_model(name: str) -> bool:
    """A factory in a module of the user's own that is called `hf` or `timm` takes precedence."""
    return name.startswith(("timm:", "hf:")) and not is_function(name)


def library_model(name: str, num_classes: int, image_size: int) -> nn.Module:
    extra, _, own_name = name.partition(":")
    package, build = ("timm", _of_timm) if extra == "timm" else ("transformers", _of_hugging_face)
    if not find_spec(package):
        raise DsbatchError(f'{name} needs {package}. Run: pip install "dsbatch[{extra}]"')
    try:
        model: nn.Module = build(import_module(package), own_name, num_classes, image_size)
    except DsbatchError:
        raise
    except Exception as error:
        raise DsbatchError(f'{name} cannot be loaded ({one_line(error)}). Check "model".') from error
    return model


def _of_timm(timm: Any, name: str, num_classes: int, image_size: int) -> Any:
    """A name with a tag, such as resnet18.a1_in1k, is that of pretrained weights."""
    architecture, _, tag = name.partition(".")
    if not timm.is_model(architecture):
        raise DsbatchError(
            f'timm has no model "{architecture}". {did_you_mean(architecture, timm.list_models())}'
        )
    defaults = timm.models.get_pretrained_cfg(name)
    options = {"img_size": image_size} if defaults and defaults.fixed_input_size else {}
    return timm.create_model(name, pretrained=bool(tag), num_classes=num_classes, **options)


def _of_hugging_face(transformers: Any, name: str, num_classes: int, image_size: int) -> Any:
    check_model_sizes(name, transformers.PretrainedConfig.get_config_dict(name)[0])
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    head = _head(transformers, config)
    options: dict[str, Any] = {"dtype": "float32", "attn_implementation": None, "trust_remote_code": False}
    if head.endswith("Classification"):
        options |= {"num_labels": num_classes, "ignore_mismatched_sizes": True}
    model = getattr(transformers, f"AutoModel{head}").from_pretrained(name, **options)
    model.config.use_cache = False
    return model


def _head(transformers: Any, config: Any) -> str:
    """The end of the auto class's name. An encoder that was saved without a classifier gets a new one."""
    saved = " ".join(config.architectures or ())
    if type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        return "ForImageClassification"
    if classifier := next((each for each in _CLASSIFIERS if each in saved), None):
        return classifier
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and "ForCausalLM" not in saved:
        return _CLASSIFIERS[0]
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not config.is_encoder_decoder:
        return "ForCausalLM"
    raise DsbatchError(
        f"hf: takes image and text classifiers, and causal language models, but {config.name_or_path} is a "
        f"{config.model_type} model. Write a package.module:factory that returns it."
    )
