"""The kinds of value that keys take, and the sections that several groups of keys share."""

from typing import Annotated, Any, Literal, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    ValidationInfo,
    field_validator,
)

_DTYPE_ALIASES = {
    "fp32": "float32",
    "float": "float32",
    "bf16": "bfloat16",
    "fp16": "float16",
    "half": "float16",
}


def _full_dtype_name(value: Any) -> Any:
    return _DTYPE_ALIASES.get(value, value) if isinstance(value, str) else value


def as_list(value: Any) -> Any:
    return [] if value is None else value if isinstance(value, list) else [value]


def _count_or_all(value: int) -> int:
    if value < 1 and value != -1:
        raise ValueError("it should be at least 1, or -1 for all")
    return value


OneOrMore = BeforeValidator(as_list)
Text = Annotated[str, Field(min_length=1)]
Texts = Annotated[list[Text], OneOrMore]
Dtype = Annotated[Literal["float32", "bfloat16"], BeforeValidator(_full_dtype_name)]
AutoDtype = Annotated[Literal["auto", "float32", "bfloat16", "float16"], BeforeValidator(_full_dtype_name)]
Share = Annotated[float, Field(ge=0, le=1)]
PositiveShare = Annotated[float, Field(gt=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]
TopK = Annotated[int, Field(ge=-1)]
CountOrAll = Annotated[int, AfterValidator(_count_or_all)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
FreeForm = Annotated[dict[str, Any], BeforeValidator(lambda value: {} if value is None else value)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, protected_namespaces=()
    )

    @field_validator("*", mode="before")
    @classmethod
    def _no_boolean_for_a_number(cls, value: Any, info: ValidationInfo) -> Any:
        annotation = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and bool not in (annotation, *get_args(annotation)):
            raise ValueError("it takes neither true nor false")
        return value


class EngineKwargs(Section):
    vllm: FreeForm


class Engine(Section):
    name: Literal["auto", "torch", "vllm"]
    dtype: AutoDtype
    gpu_memory_utilization: PositiveShare
    max_num_seqs: PositiveInt
    max_num_batched_tokens: PositiveInt
    free_cache_engine: bool
    tensor_model_parallel_size: PositiveInt
    enforce_eager: bool
    enable_chunked_prefill: bool | None
    enable_prefix_caching: bool | None
    max_model_len: PositiveInt | None
    engine_kwargs: EngineKwargs
