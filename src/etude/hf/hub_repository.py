"""A model's repository on the Hugging Face hub: checking that it may be written to, and committing an export.

A repository holds one export at a time. Its visibility is set when it is created, and is never changed here.
"""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from itertools import count
from pathlib import Path

import huggingface_hub  # cheap: it loads its parts on first use

from etude.data.io.rows import format_names
from etude.errors import ConfigError, EtudeError, InputError, first_line
from etude.utils.files import MODEL_CARD, is_sealed
from etude.utils.formatting import to_one_line
from etude.utils.logging import logger
from etude.utils.urls import redact

# The files that a library reads as part of the model. One that is left from an earlier model would be loaded
# with the new one or in its place, as an adapter is, or a chat template in a file of its own.
_PART_OF_A_MODEL = re.compile(
    r"""(\d+_\w+/)?  # a module of sentence-transformers
    (   (model|pytorch_model|adapter_model|tf_model|flax_model)(-\d+-of-\d+)?
            \.(safetensors|bin|h5|msgpack)(\.index\.json)?
    |   ((adapter|generation|tokenizer|processor|(video_)?preprocessor|sentence_bert)_)?config\.json
    )
    | model\.(gguf|onnx([._]data)?) | Modelfile | etude_\w+\.(json|safetensors)
    | (tokenizer|vocab|target_vocab|added_tokens|special_tokens_map|normalizer|modules)\.json
    | config_sentence_transformers\.json | chat_template\.(json|jinja)
    | additional_chat_templates/[^/]+\.jinja
    | (vocab|merges)\.txt | (tokenizer|spiece|sentencepiece\.bpe)\.model | (source|target)\.spm
    """,
    re.VERBOSE,
)
_LOGIN = "Run `hf auth login`, or set HF_TOKEN, with a token that may write."


class HubRepository:
    """The repository that an upload goes to, as the user's own token sees it."""

    def __init__(self, name: str, public: bool) -> None:
        """Check the name, and that there is a token. The hub is not asked yet."""
        from huggingface_hub.constants import HF_HUB_OFFLINE
        from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

        try:
            validate_repo_id(name)
        except ValueError as error:
            raise ConfigError(f"The hub takes no such name. {error}") from None
        if HF_HUB_OFFLINE:
            raise ConfigError("HF_HUB_OFFLINE keeps the hub out of reach. Unset it to upload.")
        try:
            token = huggingface_hub.get_token()
        except Exception as error:  # it may read a file, or exchange an identity for a token
            raise ConfigError(f"The hub's token cannot be had: {redact(first_line(error))}") from None
        if not token:
            raise ConfigError(f"An upload needs a token for the hub. {_LOGIN}")
        if not re.fullmatch(r"[!-~]+", token):  # the HTTP client's own error would quote it
            raise ConfigError(f"The token for the hub has characters that no token has. {_LOGIN}")
        self.name, self.token, self._public = name, token, public
        self._api = huggingface_hub.HfApi(token=token, library_name="etude")

    @property
    def url(self) -> str:
        """The URL of its page."""
        return redact(f"{self._api.endpoint}/{self.name}")

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Make sure of the right to write, before the block does its slow work.

        Only creating a repository proves the right to create it. A new one is removed if the block fails.
        """
        with self._errors():
            self._api.whoami()  # to a wrong token, a private repository would only seem to be missing
            is_new = not self._api.repo_exists(self.name)
            if is_new:
                self._api.create_repo(self.name, private=not self._public)
            self._api.auth_check(self.name, write=True)
            head = self._inspect().sha
        try:
            yield
        except BaseException:
            with suppress(EtudeError), self._errors():
                if is_new and self._inspect().sha == head:  # so nobody has put anything there
                    self._api.delete_repo(self.name)
            raise

    def has_model(self, name: str) -> bool:
        """Return whether the hub has another model, of this name."""
        with self._errors():
            return self._api.repo_exists(name)

    def commit(self, folder: Path, message: str) -> None:
        """Put the folder's files in place of any model that is there, in one commit."""
        paths = {
            path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()
        }
        with self._errors():
            self._inspect()  # the export may have taken an hour
            added = [huggingface_hub.CommitOperationAdd(name, path) for name, path in paths.items()]
            # Under the repository's own .gitignore, the hub would leave files out without a word.
            self._api.preupload_lfs_files(self.name, added, gitignore_content="# nothing\n")
            info = self._inspect()
            present = [each.rfilename for each in info.siblings or ()]
            stale = [name for name in present if name not in paths and _PART_OF_A_MODEL.fullmatch(name)]
            kept = self._keep_users_card(present, info.sha)
            added += [huggingface_hub.CommitOperationAdd(name, card) for name, card in kept.items()]
            operations: list[huggingface_hub.CommitOperation] = [*added]
            operations += map(huggingface_hub.CommitOperationDelete, stale)
            # With a parent, the commit fails if the repository is no longer as it was inspected.
            self._api.create_commit(self.name, operations, commit_message=message, parent_commit=info.sha)
        if stale:
            logger.warning(f"removed the earlier model's {format_names(stale)}, which the history still has")
        for name in kept:
            logger.warning(f"the repository's card was not as Etude wrote it, so it is kept as {name}")

    def _inspect(self) -> "huggingface_hub.ModelInfo":
        """Return what the repository holds now, after checking that it is as visible as the user asked."""
        info = self._api.model_info(self.name)
        if info.id.lower() != self.name.lower():
            raise ConfigError(f"{self.name} has moved to {info.id}. Upload to that name, or to another.")
        if not info.private and not self._public:
            raise ConfigError(
                f"{self.name} is public, so anyone would see the model. Add --public to upload it there, "
                "or choose another name."
            )
        if info.private and self._public:
            raise ConfigError(
                f"{self.name} is private, and making it public would show its other files and its history "
                f"too. Leave out --public, or first make it public at {self.url}/settings."
            )
        return info

    def _keep_users_card(self, present: list[str], revision: str | None) -> dict[str, bytes]:
        """Return the repository's card under a free name, if somebody has written or edited it."""
        if MODEL_CARD not in present:
            return {}
        with tempfile.TemporaryDirectory(prefix="etude-") as scratch:
            card = Path(
                self._api.hf_hub_download(self.name, MODEL_CARD, revision=revision, cache_dir=scratch)
            )
            if is_sealed(card):
                return {}
            names = (f"README.kept{f'-{number}' if number > 1 else ''}.md" for number in count(1))
            return {next(name for name in names if name not in present): card.read_bytes()}

    @contextmanager
    def _errors(self) -> Iterator[None]:
        """Turn whatever the hub's client raises into one message, which never has the token."""
        try:
            yield
        except EtudeError:
            raise
        except Exception as error:  # the client raises its HTTP library's errors too
            cause = error.__cause__ if isinstance(error, RuntimeError) and error.__cause__ else error
            status = getattr(getattr(cause, "response", None), "status_code", None)
            said = " ".join(str(getattr(cause, "server_message", None) or cause).split())
            # A URL's query may hold the signature that lets anyone write a large file.
            said = to_one_line(redact(said.replace(self.token, "[hidden]"))).rstrip(".")
            if status == HTTPStatus.UNAUTHORIZED:
                raise InputError(f"The hub does not accept the token. {_LOGIN}") from None
            if status == HTTPStatus.FORBIDDEN:
                raise InputError(
                    f"The hub does not let this token write to {self.name}: {said}. Check the owner's name, "
                    "and that the token may write there."
                ) from None
            raise EtudeError(
                f"The upload to {self.name} failed: {said or type(cause).__name__}. It is safe to run the "
                "command again."
            ) from None
