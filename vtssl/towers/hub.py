"""Error messages for models that timm, transformers or the Hugging Face hub cannot provide."""

from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

from vtssl.errors import InputError, first_line


def check_reachable(key: str, repository: str) -> None:
    """Fails fast if an uncached model cannot be fetched. The hub's client would retry each file for half a minute."""
    files = ("config.json", "model.safetensors", "pytorch_model.bin")
    try:
        if not any(isinstance(try_to_load_from_cache(repository, file), str) for file in files):
            get_hf_file_metadata(hf_hub_url(repository, files[0]))
    except Exception as error:
        refused = isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403, 404)
        if refused or isinstance(error, errors.HFValidationError):
            raise InputError(
                f"{key} is {repository}, which is neither a folder nor a model that the Hugging Face hub offers. "
                "Check the name; for a private model, run `hf auth login`."
            ) from None
        raise InputError(
            f"{key} is {repository}, which is not on this machine, and the Hugging Face hub cannot be reached "
            f"({first_line(error)}). Connect once to download it, name a local folder, "
            "or train from scratch with --config coco-scratch."
        ) from None


@contextmanager
def explained(key: str, name: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # These libraries raise many types.
        raise InputError(f"{key} is {name}, which cannot be built: {first_line(error)}. {remedy}") from None
