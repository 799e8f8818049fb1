"""Finds a model's files, in a folder or on the Hugging Face Hub."""

import contextlib
import glob
import json
import os
from collections.abc import Callable
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from spanwise.core.errors import CheckpointError
from spanwise.utils.logs import logger

TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.*"]
VOCABULARY_FILES = ["vocab.txt", "vocab.json", "merges.txt", "tokenizer.model", "sentencepiece.bpe.model"]
SIDE_FILES = ["added_tokens.json", "processor_config.json", "additional_chat_templates/*.jinja"]
"""Files that seldom change a tokenizer, so a cached model loads without them when the Hub cannot be reached."""


class ModelFiles:
    def __init__(self, name: str, revision: str | None, download_dir: str | None, token: str | bool | None) -> None:
        self.name = name
        self._revision, self._download_dir, self._token = revision, download_dir, token

    def renamed(self, name: str, keeps_revision: bool = True) -> "ModelFiles":
        """The files of another folder or repository, fetched with the same options."""
        return ModelFiles(name, self._revision if keeps_revision else None, self._download_dir, self._token)

    def fetch(self, patterns: list[str]) -> Path:
        """The folder that holds whichever of these files the model has."""
        if (own := self._folder()) is not None:
            return own
        patterns = [*patterns, "config.json"]  # the library warns when nothing matches
        if (cached := self._cached(patterns)) is not None:
            self._revision = cached.name
            return cached
        return self._download(patterns)

    def fetch_if_online(self, patterns: list[str]) -> None:
        """Fetches these files too. If the Hub cannot be reached, it names those that the cache lacks, and goes on."""
        try:
            self.fetch(patterns)
        except CheckpointError as error:
            from huggingface_hub.errors import LocalEntryNotFoundError

            if not isinstance(error.__cause__, LocalEntryNotFoundError):
                raise
            snapshot, _ = self._snapshot()
            wanted = _matching(self.known_names(), patterns)
            absent = [name for name in wanted if not (snapshot and (snapshot / name).exists())]
            logger.warning("The Hub cannot be reached, so %s is loaded without %r.", self.name, absent)

    def _download(self, patterns: list[str]) -> Path:
        # Slow to import, and a cached model does not need it.
        from huggingface_hub import hf_hub_download, snapshot_download
        from huggingface_hub.errors import EntryNotFoundError

        options: dict[str, Any] = {"cache_dir": self._download_dir, "token": self._token, "tqdm_class": _download_bar()}
        try:
            # The config names the commit, since a mirror's index can be ahead of its files. GGUF models have none.
            revision = self._revision
            with contextlib.suppress(EntryNotFoundError):
                revision = Path(hf_hub_download(self.name, "config.json", revision=revision, **options)).parent.name
            folder = snapshot_download(self.name, revision=revision, allow_patterns=patterns, **options)
        except (OSError, ValueError) as error:
            raise self._unreachable(error) from error
        except Exception as error:  # its retries have run out, and its HTTP and Xet clients share no error class
            raise CheckpointError(
                f"The download of {self.name!r} from the Hugging Face Hub was cut off, or kept failing: check the "
                f"connection and any proxy, and try again. Finished files are kept. ({_first_line(error)})"
            ) from error
        self._revision = Path(folder).name  # later files come from the same commit, with no look-up
        return Path(folder)

    def fetch_chosen(self, choose: Callable[[list[str]], list[str]]) -> Path:
        """Fetches the files that `choose` picks from all the model's names, and gives the first."""
        if (folder := self._folder()) is not None:
            return folder / choose(self.known_names())[0]
        with contextlib.suppress(CheckpointError):  # the cache's list may be out of date
            names = choose(self.known_names())
            if (cached := self._cached([glob.escape(name) for name in names])) is not None:
                return cached / names[0]
        names = choose(listed := self._names_on_hub())
        if absent := [name for name in names if name not in listed]:
            raise CheckpointError(f"{self.name} lacks the part {absent[0]!r}: choose another of its models.")
        return self._download([glob.escape(name) for name in names]) / names[0]

    def known_names(self) -> list[str]:
        """The files in a folder, or those that the cache lists. Any fetch from the Hub leaves such a list."""
        if (folder := self._folder()) is not None:
            return _names_under(folder)
        snapshot, listed = self._snapshot()
        return listed if listed is not None else _names_under(snapshot) if snapshot else []

    def _folder(self) -> Path | None:
        """The model's local folder, or None for a name on the Hub."""
        path = Path(self.name).expanduser()
        if self.name and path.is_dir():
            return path
        if path.exists() or self.name.startswith((".", "/", "~")):
            message = f"The model {self.name!r} is not a folder: name the one that holds config.json, or a GGUF file."
            raise CheckpointError(message)
        return None

    def _names_on_hub(self) -> list[str]:
        from huggingface_hub import HfApi

        try:
            return HfApi().list_repo_files(self.name, revision=self._revision, token=self._token)
        except Exception as error:  # the errors of its HTTP client have no base in common with its own
            if known := self.known_names():
                return known
            raise self._unreachable(error) from error

    def _unreachable(self, error: Exception) -> CheckpointError:
        return CheckpointError(
            f"The model {self.name!r} is not a folder, and cannot be fetched from the Hugging Face Hub. Check the "
            f"name and the connection, and set HF_TOKEN if it is gated. ({_first_line(error)})"
        )

    def _cached(self, patterns: list[str]) -> Path | None:
        """The cached snapshot, if the Hub's file list beside it shows that it has every file that matches.

        With no revision, it is the commit that was last downloaded. A branch or tag that is named is looked up anew.
        """
        snapshot, listed = self._snapshot(by_branch=False)
        if snapshot is None or listed is None or not snapshot.is_dir():
            return None
        return snapshot if all((snapshot / name).exists() for name in _matching(listed, patterns)) else None

    def _snapshot(self, by_branch: bool = True) -> tuple[Path | None, list[str] | None]:
        """Where the cache keeps the revision, and the Hub's file list, which older libraries do not save."""
        from huggingface_hub import constants

        cache = Path(os.path.expanduser(self._download_dir or constants.HF_HUB_CACHE))
        repository, commit, listing = cache / f"models--{self.name.replace('/', '--')}", self._revision, None
        with contextlib.suppress(OSError, ValueError):
            if by_branch or not commit:
                commit = (repository / "refs" / (commit or "main")).read_text().strip()
        if not commit:
            return None, None
        with contextlib.suppress(OSError, ValueError):
            listing = json.loads((repository / "trees" / f"{commit}.json").read_bytes())
        is_understood = isinstance(listing, dict) and listing.get("format_version") == 1
        return repository / "snapshots" / commit, list(listing["files"]) if listing and is_understood else None


def _matching(names: list[str], patterns: list[str]) -> list[str]:
    return [name for name in names if any(fnmatch(name, pattern) for pattern in patterns)]


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _names_under(folder: Path) -> list[str]:
    """A folder's files and those one level down, as large GGUF models have a folder for each quantisation type."""
    return [name for pattern in ("*", "*/*") for name in glob.glob(pattern, root_dir=folder)]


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
