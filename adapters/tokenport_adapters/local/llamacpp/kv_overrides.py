"""The `kv_overrides` option: values that llama.cpp reads in place of a GGUF file's metadata."""

from typing import Annotated, Any

from pydantic import AfterValidator

OverrideValue = bool | int | float | str
# llama.cpp keeps a key or a text in 128 bytes, with a zero at its end.
_MOST_BYTES = 127
# It would cut any other integer to 32 bits.
_INTEGERS = range(-(2**31), 2**32)


def _check(overrides: dict[str, OverrideValue]) -> dict[str, OverrideValue]:
    for key, value in overrides.items():
        if key.startswith("tokenizer."):
            raise ValueError(
                f"cannot change '{key}', since the gateway tokenises. Set the model's tokenizer, "
                "chat_template or eos_token_ids"
            )
        if key == "general.architecture":
            raise ValueError(f"cannot change '{key}', which the names of the other keys go by")
        texts = [key, value] if isinstance(value, str) else [key]
        if not key or any(len(text.encode()) > _MOST_BYTES or "\0" in text for text in texts):
            raise ValueError(f"takes keys and texts of at most {_MOST_BYTES} bytes, unlike '{key}'")
        if isinstance(value, int) and value not in _INTEGERS:
            raise ValueError(f"takes integers of 32 bits, but '{key}' is {value}")
    return overrides


KvOverrides = Annotated[dict[str, OverrideValue], AfterValidator(_check)]


def override_array(overrides: KvOverrides) -> Any:
    """Return the overrides as the C array that llama.cpp takes, which ends with an empty key."""
    import llama_cpp

    kinds = {
        bool: (llama_cpp.LLAMA_KV_OVERRIDE_TYPE_BOOL, "val_bool"),
        int: (llama_cpp.LLAMA_KV_OVERRIDE_TYPE_INT, "val_i64"),
        float: (llama_cpp.LLAMA_KV_OVERRIDE_TYPE_FLOAT, "val_f64"),
        str: (llama_cpp.LLAMA_KV_OVERRIDE_TYPE_STR, "val_str"),
    }
    array = (llama_cpp.llama_model_kv_override * (len(overrides) + 1))()
    for entry, (key, value) in zip(array, overrides.items(), strict=False):
        entry.key, (entry.tag, member) = key.encode(), kinds[type(value)]
        setattr(entry.value, member, value.encode() if isinstance(value, str) else value)
    return array
