"""Whether a model pools, and how: all that its small files and the settings say."""

from dataclasses import dataclass, fields, replace
from typing import Any

from jaxserve.cache.spec import PagedKV
from jaxserve.config import EngineConfig, Limits
from jaxserve.errors import StartupError
from jaxserve.layers.parameter import Parameter, declared
from jaxserve.models.config_json import Options
from jaxserve.models.files import ModelFiles
from jaxserve.models.registry import read_spec
from jaxserve.models.spec import ModelSpec
from jaxserve.pooling.encoder import CONFIG_CLASSES, Encoder, EncoderSpec
from jaxserve.pooling.sentence_files import SentenceFiles, list_modules, read_sentence_files
from jaxserve.requests.pooling import PoolingOffer
from jaxserve.utils.checks import brief, is_integer

_CLASSIFIER = "ForSequenceClassification"
_ENDINGS = _CLASSIFIER, "Model", "ForCausalLM", "ForMaskedLM", "ForPreTraining"
_POOLING_TYPES = {"CLS": "cls", "MEAN": "mean", "LAST": "lasttoken"}
_ACTIVATIONS = {"Identity": "identity", "Sigmoid": "sigmoid"}
_FOR_GENERATION = (
    *("tensor_parallel_size", "enable_lora", "speculative_config", "kv_cache_dtype"),
    *("kv_offloading_size", "target_itl_ms"),
)


@dataclass(frozen=True, kw_only=True)
class PoolingModel:
    files: ModelFiles
    spec: EncoderSpec | ModelSpec
    modes: tuple[str, ...]
    offer: PoolingOffer
    max_model_len: int
    answers: tuple[str | int, ...] = ()
    """Tokens whose logits are a decoder's scores. Of two, the first is taken from the second."""

    @property
    def attention(self) -> list[PagedKV]:
        """Each kind of layer's. All have pages of one shape."""
        if isinstance(spec := self.spec, EncoderSpec):
            return [PagedKV(spec.num_heads, spec.num_heads, spec.head_dim, None)]
        return list(dict.fromkeys(spec.device_pages.values()))

    @property
    def parameters(self) -> list[Parameter]:
        if isinstance(self.spec, EncoderSpec):
            return declared(Encoder(self.spec))
        return list(self.spec.parameters.values())

    def limits(self, config: EngineConfig, is_cpu: bool) -> Limits:
        """A step holds whole inputs, so one that exceeds the token budget has a step to itself."""
        return Limits(
            max_model_len=self.max_model_len,
            max_num_batched_tokens=config.max_num_batched_tokens or (2048 if is_cpu else 8192),
            max_num_seqs=config.max_num_seqs or (128 if is_cpu else 512),
            block_size=config.block_size,
            num_blocks=0,
        )


def pools(config: EngineConfig, files: ModelFiles, config_json: Options) -> bool:
    is_converted = config.convert in ("embed", "classify")
    if config.runner == "generate" and is_converted:
        raise StartupError(f"convert {config.convert} needs runner pooling, not generate")
    if config.runner != "auto":
        return config.runner == "pooling"
    return (
        is_converted
        or config_json.get("model_type") in list(CONFIG_CLASSES)
        or _architecture(config_json).endswith(_CLASSIFIER)
        or _is_bare_decoder(config_json)
        or bool({"Pooling", "LogitScore"} & list_modules(files.folder).keys())
    )


def describe(config: EngineConfig, files: ModelFiles, config_json: Options) -> PoolingModel:
    """Refuses, by name, whatever it would run wrongly."""
    for setting in fields(config):
        if setting.name in _FOR_GENERATION and getattr(config, setting.name) != setting.default:
            raise StartupError(f"{setting.name} is not implemented for a pooling model")
    spec, sentence = _read_spec(config, config_json), read_sentence_files(files)
    is_decoder = isinstance(spec, ModelSpec)
    answers = config_json.get("classifier_from_token") or sentence.answer_ids
    if answers and not (is_decoder and isinstance(answers, list | tuple) and len(answers) <= 2):
        raise StartupError("classifier_from_token needs a decoder, and a list of one or two tokens")
    has_head = bool(answers) or _architecture(config_json).endswith(_CLASSIFIER)
    classifies = config.convert == "classify" or (config.convert != "embed" and has_head)
    mode, uses_activation = _read_pooler_config(config.pooler_config or {})
    usual = "lasttoken" if is_decoder else "cls"
    modes = (mode,) if mode else (not classifies and sentence.modes) or (usual,)
    offer = PoolingOffer(
        width=len(modes) * spec.hidden_size,
        uses_activation=sentence.normalizes,
        dimensions=tuple(_listed(config_json, "matryoshka_dimensions")),
        prompts=sentence.prompts,
        default_prompt=sentence.default_prompt,
        pools_prompt=sentence.pools_prompt,
        lowers_case=sentence.lowers_case,
        is_decoder=is_decoder,
    )
    if classifies:
        labels = (str(answers[-1]),) if answers else _labels(config_json)
        activation = _activation(config_json, sentence, len(labels))
        offer = replace(
            offer, width=len(labels), labels=labels, activation=activation, uses_activation=True
        )
    if uses_activation is not None:
        offer = replace(offer, uses_activation=uses_activation)
    window = min(sentence.max_length or spec.max_positions, spec.max_positions)
    if config.max_model_len and config.max_model_len != -1:
        window = config.max_model_len
    if window > spec.max_positions:
        raise StartupError(f"max_model_len exceeds the model's {spec.max_positions} positions")
    return PoolingModel(
        files=files,
        spec=spec,
        modes=modes,
        offer=offer,
        max_model_len=window,
        answers=tuple(answers) if classifies else (),
    )


def _architecture(config_json: Options) -> str:
    names = config_json.get("architectures")
    return str(names[0]) if names and isinstance(names, list) else ""


def _is_bare_decoder(config_json: Options) -> bool:
    """Such as Qwen3Model, beside the model_type qwen3."""
    family = str(config_json.get("model_type")).replace("_", "")
    return _architecture(config_json).lower() == f"{family}model"


def _read_spec(config: EngineConfig, config_json: Options) -> EncoderSpec | ModelSpec:
    is_plain = _architecture(config_json).endswith(_ENDINGS) or not _architecture(config_json)
    if is_plain and config_json.get("model_type") in list(CONFIG_CLASSES):
        if config.quantization:
            raise StartupError("quantization is not implemented for an encoder")
        return EncoderSpec.read(config_json)
    try:
        spec = read_spec(config_json | {"architectures": None} if is_plain else config_json)
    except StartupError as error:
        encoders = ", ".join(CONFIG_CLASSES)
        raise StartupError(f"{error}. The encoders that pool are {encoders}") from error
    shapes = {
        (own.kv_heads, own.head_dim) if isinstance(own, PagedKV) and own.source is None else None
        for own in spec.caches
    }
    if None in shapes or len(shapes) > 1:
        raise StartupError(
            "pooling needs a decoder whose layers all attend, with heads of one size"
        )
    if spec.scheme:
        spec = replace(spec, scheme=replace(spec.scheme, has_kv_scales=False))
    return spec.quantised_as(config.quantization)


def _read_pooler_config(given: Options) -> tuple[str | None, bool | None]:
    mode = uses_activation = None
    for name, value in given.items():
        if name in ("pooling_type", "seq_pooling_type") and value in list(_POOLING_TYPES):
            mode = _POOLING_TYPES[value]
        elif name in ("use_activation", "normalize") and isinstance(value, bool):
            uses_activation = value
        else:
            raise StartupError(
                f"pooler_config has {name}={brief(value)}. It takes a pooling_type of CLS, MEAN or "
                "LAST, and a use_activation of true or false"
            )
    return mode, uses_activation


def _listed(config_json: Options, name: str) -> list[int]:
    values = config_json.get(name) or []
    if not (isinstance(values, list) and all(map(is_integer, values))):
        raise StartupError(f"config.json: {name} must be a list of integers")
    return values


def _labels(config_json: Options) -> tuple[str, ...]:
    names = config_json.get("id2label") or {}
    count = len(names) if names and isinstance(names, dict) else config_json.get("num_labels", 2)
    if not (isinstance(names, dict) and is_integer(count) and count > 0):
        raise StartupError("config.json: id2label must map ids to names, or num_labels count them")
    return tuple(str(names.get(str(index), f"LABEL_{index}")) for index in range(count))


def _activation(config_json: Options, sentence: SentenceFiles, num_labels: int) -> Any:
    own = config_json.get("sentence_transformers")
    named = sentence.activation or (own.get("activation_fn") if isinstance(own, dict) else None)
    if named := named or config_json.get("sbert_ce_default_activation_function"):
        if (name := str(named).rpartition(".")[2]) not in _ACTIVATIONS:
            raise StartupError(f"the activation {brief(named)} is not Identity or Sigmoid")
        return _ACTIVATIONS[name]
    if (problem := config_json.get("problem_type")) == "regression":
        return "identity"
    return "sigmoid" if num_labels == 1 or problem == "multi_label_classification" else "softmax"
