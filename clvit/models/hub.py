"""Finds a checkpoint's files, in a folder or on the Hugging Face Hub."""

from pathlib import Path

import huggingface_hub

from clvit.errors import UserError


class Files:
    """The files of `source`: a folder, a Hub name, or NAME@REVISION. A cached one needs no network.

    Attributes:
        pinned: For the Hub, NAME@COMMIT once a file has been found. Otherwise "".
    """

    def __init__(self, source: str):
        self.source, self.pinned, path = source, "", Path(source).expanduser()
        self._folder = path if path.is_dir() else None
        if not self._folder and (path.exists() or source.startswith(("/", ".", "~"))):
            raise UserError(
                f"model.weights={source} is not a folder. Give the one that holds "
                "model.safetensors."
            )

    def find(self, name: str) -> Path | None:
        """Returns the file, which is fetched if need be, or None if the checkpoint lacks it."""
        if self._folder:
            return path if (path := self._folder / name).is_file() else None
        # The first file settles the commit, so the files of two commits are never mixed.
        repository, _, revision = (self.pinned or self.source).partition("@")
        at = revision or None
        try:
            found = huggingface_hub.try_to_load_from_cache(repository, name, revision=at)
            if found is None:
                found = huggingface_hub.hf_hub_download(repository, name, revision=at)
        except huggingface_hub.errors.RemoteEntryNotFoundError:
            return None
        except Exception as error:  # The hub's, the client's and the disk's errors share no base.
            reason = str(error).strip().partition("\n")[0]
            raise UserError(
                f"Could not fetch model.weights={self.source}: {reason}\n"
                "Check the name, or download the checkpoint elsewhere and give its folder."
            ) from error
        if not isinstance(found, str):  # The cache remembers that there is no such file.
            return None
        self.pinned = f"{repository}@{Path(found).parent.name}"
        return Path(found)
