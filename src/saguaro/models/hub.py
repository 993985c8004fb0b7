"""Fetches from the Hugging Face hub only the files that are needed. A complete earlier download needs no network."""

import glob
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from saguaro.errors import ModelError
from saguaro.models.files import INDEX, has_weights, weight_files
from saguaro.models.gguf.names import pick, split_names

# All but the weights. Code and pickles are never fetched.
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    INDEX,
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
]
ID = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?::([\w.-]+))?")


@dataclass(frozen=True)
class Repository:
    name: str
    revision: str | None = None
    token: str | None = field(default=None, repr=False)

    def folder(self) -> Path:
        """With the small files. The weights come later, once the model is known to suit."""
        cached = self._cached()
        if (
            cached
            and all((cached / name).exists() for name in ("config.json", "tokenizer.json"))
            and has_weights(cached)
        ):
            return cached
        return self._download(_SMALL_FILES)

    def fetch_weights(self, folder: Path) -> None:
        # A snapshot's folder is named after its commit, so the weights match the config even if the branch moves.
        self._download([glob.escape(name) for name in weight_files(folder)], folder.name)

    def gguf(self, quantization: str | None) -> Path:
        """The first file of the GGUF model with that name, or of the only one."""
        if quantization and (cached := self._cached()):
            names = [path.relative_to(cached).as_posix() for path in cached.rglob("*.gguf")]
            for name in pick(names, quantization)[:1]:
                if set(split_names(name)) <= set(names):
                    return cached / name
        from huggingface_hub import list_repo_files

        with self._explained():
            names = list_repo_files(self.name, revision=self.revision, token=self.token)
        found, offered = pick(names, quantization), pick(names, None)
        if not offered:
            raise ModelError(f"{self.name} has {'no' if quantization else 'neither a config.json nor a'} GGUF file")
        if len(found) != 1:
            raise ModelError(f"name one of these GGUF files, as in {self.name}:Q4_K_M: {', '.join(offered)}")
        return self._download([glob.escape(name) for name in split_names(found[0])]) / found[0]

    def _cached(self) -> Path | None:
        from huggingface_hub import constants

        root = Path(constants.HF_HUB_CACHE, "--".join(["models", *self.name.split("/")]))
        reference = root / "refs" / (self.revision or "main")
        folder = root / "snapshots" / (reference.read_text().strip() if reference.is_file() else str(self.revision))
        return folder if folder.is_dir() else None

    def _download(self, patterns: Sequence[str], commit: str | None = None) -> Path:
        from huggingface_hub import snapshot_download

        with self._explained():
            options = {"revision": commit or self.revision, "token": self.token}
            return Path(snapshot_download(self.name, allow_patterns=list(patterns), **options))  # type: ignore[call-overload]

    @contextmanager
    def _explained(self) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except errors.GatedRepoError:
            raise ModelError(
                f"{self.name} is gated: accept its terms on the hub, then set HF_TOKEN or pass hf_token"
            ) from None
        except errors.RevisionNotFoundError:
            raise ModelError(f"{self.name} has no revision {self.revision!r}") from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise ModelError(
                f"model {self.name!r} not found: it is neither a path nor on the hub; if it is private, set HF_TOKEN"
            ) from None
        except Exception as error:  # the hub's client passes on the errors of whichever HTTP library it uses
            reason = str(error).strip().partition("\n")[0]
            raise ModelError(
                f"model {self.name!r} is not on this machine in full, and could not be downloaded: {reason}"
            ) from None
