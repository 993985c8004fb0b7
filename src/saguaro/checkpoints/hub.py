"""Fetches from the Hugging Face hub only the files that are needed. A complete earlier download needs no network."""

import fnmatch
import glob
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from saguaro.checkpoints.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, INDEX, has_weights, read_json, weight_files
from saguaro.checkpoints.gguf.header import MAGIC, Header, parse_header
from saguaro.checkpoints.gguf.names import pick, split_names
from saguaro.checkpoints.quantized.scheme import AWQ_CONFIG, GPTQ_CONFIG, MODELOPT_CONFIG
from saguaro.errors import ModelError

# All but the weights. Code is never fetched.
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    ADAPTER_CONFIG,
    MODELOPT_CONFIG,
    GPTQ_CONFIG,
    AWQ_CONFIG,
    INDEX,
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    # Of sentence-transformers.
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "[0-9]_*/config.json",
    "[0-9]_*/model.safetensors",
]
# Ollama's users write the hub's address in front.
ID = re.compile(r"(?:(?:https://)?(?:hf|huggingface)\.co/)?(\w[\w.-]*(?:/\w[\w.-]*)?)(?::([\w.-]+))?")

# A header is mostly its vocabulary, which takes up to about 15 MB.
_HEADER_STEP_BYTES = 4 << 20
_MAX_HEADER_BYTES = 128 << 20


@dataclass(frozen=True)
class Repository:
    name: str
    revision: str | None = None
    token: str | None = field(default=None, repr=False)

    def folder(self) -> Path:
        """The local folder, with the small files. The weights come later, once the model is known to suit."""
        cached = self._cached_snapshot()
        if cached and all((cached / name).exists() for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)):
            return cached
        if not (cached and (cached / "config.json").exists()):
            return self._download(_SMALL_FILES)
        if not has_weights(cached):
            # Without a network the error comes with the weights, and says which are missing.
            with suppress(ModelError):
                cached = self._download(_SMALL_FILES)
        if self._lacking(cached):
            reason = f"model {self.name!r} is not on this machine in full, and the hub did not supply the rest"
            try:
                self._download(_SMALL_FILES, cached.name)
            except ModelError as error:
                reason = str(error)
            if lacking := self._lacking(cached):
                raise ModelError(_with_missing(f"{reason}; to run it as it is, give the folder {cached}", lacking))
        return cached

    def _lacking(self, folder: Path) -> list[str]:
        """The small files that are not here. Another program may have fetched only some."""
        from huggingface_hub import errors, get_cached_repo_tree, try_to_load_from_cache

        try:
            listed = [file.path for file in get_cached_repo_tree(self.name, revision=folder.name)]
        except errors.CachedRepoTreeNotFoundError:
            # Then a file is taken to exist if most models have it, unless the hub has once said that it does not.
            usual = _usual_files(folder)
            return [name for name in usual if try_to_load_from_cache(self.name, name, revision=folder.name) is None]
        small = (name for pattern in _SMALL_FILES for name in fnmatch.filter(listed, pattern))
        return [name for name in small if not (folder / name).exists()]

    def fetch_weights(self, folder: Path, otherwise: str | None = None) -> None:
        """`otherwise` is a file that will do where the repository has no safetensors."""
        # A snapshot's folder is named after its commit, so the weights match the config even if the branch moves.
        if otherwise and not has_weights(self._download(weight_files(folder), folder.name)):
            self._download_whole([otherwise], folder.name)
            return
        self._download_whole(weight_files(folder), folder.name)

    def fetch_any(self, folder: Path, names: Sequence[str]) -> None:
        """Those of these files that the repository has, unless one of them is here already."""
        if not any((folder / name).exists() for name in names):
            self._download(names, folder.name)

    def projector(self, choose: Callable[[list[str]], str | None]) -> Path | None:
        """The vision tower that `choose` picks among the GGUF files."""
        from huggingface_hub import list_repo_files

        if (name := choose(self.cached_gguf_names())) and (cached := self._cached_snapshot()):
            return cached / name
        with self._explained():
            name = choose(list_repo_files(self.name, revision=self.revision, token=self.token))
        return self._download_whole([name]) / name if name else None

    def gguf(self, quantization: str | None, check: Callable[[list[Header]], object]) -> Path:
        """The first file of the GGUF model with that name, or of the only one.

        `check` sees its headers before it is downloaded, and may refuse it.
        """
        from huggingface_hub import list_repo_files

        if quantization and (whole := self._whole_ggufs(quantization)):
            return whole[0]
        try:
            with self._explained():
                names = list_repo_files(self.name, revision=self.revision, token=self.token)
        except ModelError as error:
            if len(whole := self._whole_ggufs(quantization)) == 1:
                return whole[0]
            here = self.cached_gguf_names()
            if whole:
                raise ModelError(self._ambiguous_message(pick(here, None))) from None
            missing = [part for name in pick(here, quantization) for part in split_names(name) if part not in here]
            raise ModelError(_with_missing(str(error), missing)) from None
        found = pick(names, quantization)
        offered = pick(names, None)
        if not offered:
            raise ModelError(f"{self.name} has {'no' if quantization else 'neither a config.json nor a'} GGUF file")
        if len(found) != 1:
            raise ModelError(self._ambiguous_message(offered))
        parts = split_names(found[0])
        if not set(parts) <= set(self.cached_gguf_names()):
            check([self._header(name) for name in parts])
        return self._download_whole(parts) / found[0]

    def _whole_ggufs(self, quantization: str | None = None) -> list[Path]:
        """The first file of each such model that has been downloaded in full."""
        cached = self._cached_snapshot()
        here = self.cached_gguf_names()
        return [cached / name for name in pick(here, quantization) if cached and set(split_names(name)) <= set(here)]

    def _ambiguous_message(self, names: Sequence[str]) -> str:
        return f"name one of these GGUF files, as in {self.name}:Q4_K_M: {', '.join(names)}"

    def _header(self, name: str) -> Header:
        """Reads no more of the file than it takes."""
        import httpx
        from huggingface_hub import hf_hub_url
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        url = hf_hub_url(self.name, name, revision=self.revision)
        headers = build_hf_headers(token=self.token)
        data = b""
        header = None
        with self._explained(), httpx.stream("GET", url, headers=headers, follow_redirects=True, timeout=60) as reply:
            if reply.headers.get("X-Error-Code") == "GatedRepo":
                raise ModelError(self._gated_message())
            for chunk in reply.raise_for_status().iter_bytes(_HEADER_STEP_BYTES):
                data += chunk
                if not data.startswith(MAGIC) or len(data) >= _MAX_HEADER_BYTES:
                    break
                header = parse_header(Path(name), data)
                if header:
                    break
        if header is None:
            raise ModelError(f"{name} in {self.name} is no GGUF file, or is damaged")
        return header

    def _download_whole(self, names: Sequence[str], commit: str | None = None) -> Path:
        """An interrupted download resumes. If it cannot, the error names what is missing."""
        try:
            folder = self._download([glob.escape(name) for name in names], commit)
            reason = f"model {self.name!r} is not on this machine in full, and the hub did not supply the rest"
        except ModelError as error:
            if (cached := self._cached_snapshot()) is None:
                raise
            folder = cached
            reason = str(error)
        if missing := [name for name in names if not (folder / name).exists()]:
            raise ModelError(_with_missing(reason, missing))
        return folder

    def cached_gguf_names(self) -> list[str]:
        cached = self._cached_snapshot()
        return [path.relative_to(cached).as_posix() for path in cached.rglob("*.gguf")] if cached else []

    def _gated_message(self) -> str:
        return f"{self.name} is gated: accept its terms on the hub, then set HF_TOKEN or pass hf_token"

    def _cached_snapshot(self) -> Path | None:
        """The folder of an earlier download, however little of it came."""
        from huggingface_hub import errors, snapshot_download

        try:
            return Path(
                snapshot_download(self.name, revision=self.revision, local_files_only=True, ignore_patterns="*")
            )
        except (errors.LocalEntryNotFoundError, errors.HFValidationError):
            return None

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
        except ModelError:
            raise
        except errors.GatedRepoError:
            raise ModelError(self._gated_message()) from None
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


def _usual_files(folder: Path) -> list[str]:
    """Those that hold a model's tokens, end tokens, sampling defaults and chat template."""
    settings = folder / "tokenizer_config.json"
    has_template = (folder / "chat_template.json").exists() or (
        settings.exists() and "chat_template" in read_json(settings)
    )
    names = ["tokenizer.json", settings.name, "generation_config.json"]
    return names if has_template else [*names, "chat_template.jinja"]


def _with_missing(reason: str, names: Sequence[str]) -> str:
    return f"{reason}; these files are missing: {', '.join(names)}" if names else reason
