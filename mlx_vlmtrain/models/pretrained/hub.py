"""Fetch a model's files from the Hugging Face Hub, with errors that say what to do."""

from pathlib import Path

from huggingface_hub import errors, snapshot_download
from huggingface_hub.utils import httpx  # exported for catching the errors of whichever client the hub uses

from ...errors import InputError

METADATA_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]


def download(repository: str, revision: str | None, patterns: list[str], hint: str = "") -> Path:
    try:
        # Subfolders hold other formats, such as ONNX.
        return Path(snapshot_download(repository, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except errors.GatedRepoError:
        raise InputError(
            f"{repository} is gated. Accept its terms at https://huggingface.co/{repository}, then run `hf auth login`."
        ) from None
    except errors.RevisionNotFoundError:
        raise InputError(f"{repository} has no revision {revision}. Name the model to use with --model.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise InputError(
            f"{repository!r} is not a folder, an alias or a model on the Hugging Face Hub. Check the spelling, or run "
            f"`hf auth login` if it is private. {hint}"
        ) from None
    except (OSError, httpx.HTTPError) as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(
            f"{repository} is not in the local cache, and could not be downloaded ({reason}). If you are offline, "
            "connect and unset HF_HUB_OFFLINE; otherwise check the name and the free disk, or give --model a folder."
        ) from None
