"""NVIDIA's ModelOpt: FP8 and NVFP4."""

from jaxserve.quantization.fp8 import PER_CHANNEL, PER_TENSOR, ScaledBytes
from jaxserve.quantization.mxfp4 import NV_GROUP, Fp4
from jaxserve.quantization.scheme import EVERY_MODULE, Encoding, Options, Scheme, any_part, choice

_ALGORITHMS: dict[str, Encoding] = {
    "FP8": ScaledBytes(PER_TENSOR),
    "FP8_PER_CHANNEL_PER_TOKEN": ScaledBytes(PER_CHANNEL),
    "NVFP4": Fp4(NV_GROUP, ".weight", factor=".weight_scale_2"),
}


def read_scheme(options: Options) -> Scheme:
    options = {**options, **(options.get("quantization") or {})}  # As hf_quant_config.json has it.
    rules = ((EVERY_MODULE, _ALGORITHMS[choice(options, "quant_algo", *_ALGORITHMS)]),)
    left_alone = any_part(options.get("ignore") or options.get("exclude_modules"))
    has_kv_scales = bool(options.get("kv_cache_scheme") or options.get("kv_cache_quant_algo"))
    return Scheme(("modelopt", "modelopt_fp4"), rules, left_alone, has_kv_scales)
