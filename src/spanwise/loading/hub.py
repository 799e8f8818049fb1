"""Finds a model's files, in a folder or on the Hugging Face Hub."""

import json
import os
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from spanwise.core.errors import CheckpointError

TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.*"]
VOCABULARY_FILES = ["vocab.txt", "vocab.json", "merges.txt", "tokenizer.model", "added_tokens.json"]


class ModelFiles:
    def __init__(self, name: str, revision: str | None, download_dir: str | None, token: str | bool | None) -> None:
        self.name = name
        self._revision, self._download_dir, self._token = revision, download_dir, token

    def fetch(self, patterns: list[str]) -> Path:
        """The folder that holds whichever of these files the model has."""
        path = Path(self.name).expanduser()
        if self.name and path.is_dir():
            return path
        if path.exists() or self.name.startswith((".", "/", "~")):
            raise CheckpointError(f"The model {self.name!r} is not a folder: name the one that holds config.json.")

        patterns = [*patterns, "config.json"]  # the library warns when nothing matches
        if (cached := self._cached(patterns)) is not None:
            self._revision = cached.name
            return cached

        from huggingface_hub import snapshot_download  # slow to import, and a cached model does not need it

        try:
            folder = snapshot_download(
                self.name,
                revision=self._revision,
                cache_dir=self._download_dir,
                token=self._token,
                allow_patterns=patterns,
                tqdm_class=_download_bar(),
            )
        except (OSError, ValueError) as error:
            raise CheckpointError(
                f"The model {self.name!r} is not a folder, and cannot be fetched from the Hugging Face Hub. Check the "
                f"name and the connection, and set HF_TOKEN if it is gated. ({str(error).strip().splitlines()[0]})"
            ) from error
        self._revision = Path(folder).name  # later files come from the same commit, with no look-up
        return Path(folder)

    def _cached(self, patterns: list[str]) -> Path | None:
        """The cached snapshot, if the Hub's file list beside it shows that it has every file that matches.

        With no revision, it is the commit that was last downloaded. A branch or tag that is named is looked up anew.
        """
        from huggingface_hub import constants

        cache = Path(os.path.expanduser(self._download_dir or constants.HF_HUB_CACHE))
        repository = cache / f"models--{self.name.replace('/', '--')}"
        try:
            commit = self._revision or (repository / "refs" / "main").read_text().strip()
            listing = json.loads((repository / "trees" / f"{commit}.json").read_bytes())
        except (OSError, ValueError):
            return None
        if not isinstance(listing, dict) or listing.get("format_version") != 1:
            return None
        wanted = (name for name in listing["files"] if any(fnmatch(name, pattern) for pattern in patterns))
        snapshot = repository / "snapshots" / commit
        return snapshot if snapshot.is_dir() and all((snapshot / name).exists() for name in wanted) else None


def _download_bar() -> Any:
    from tqdm.auto import tqdm

    class DownloadBar(tqdm):  # type: ignore[type-arg]
        """Shows only if a download takes a while, so that a small file comes quietly."""

        def __init__(self, *args: Any, name: str | None = None, **options: Any) -> None:
            super().__init__(*args, **{**options, "delay": 1.0})

        def refresh(self, *args: Any, **options: Any) -> None:
            if not self.disable and self.format_dict["elapsed"] >= self.delay:
                super().refresh(*args, **options)

    return DownloadBar
