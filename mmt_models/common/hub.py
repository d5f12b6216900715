"""Loading from Hugging Face's hub, or from a folder in its layout, with no code of theirs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mmt_models.common.errors import UserError, explain_missing_extra


@contextmanager
def explain_load(name: str) -> Iterator[None]:
    try:
        with explain_missing_extra():
            yield
    except UserError:
        raise
    except Exception as error:  # transformers and its parsers raise errors of every type.
        cause = "it needs code of its own" if "trust_remote_code" in str(error) else str(error)
        raise UserError(f"transformers could not load {name}: {cause:.500}") from None


def from_pretrained(auto_class: str, name: str, **options: Any) -> Any:
    """`transformers.<auto_class>.from_pretrained`, safe for a name from someone else's run."""
    with explain_load(name):
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        if auto_class.startswith("AutoModel"):  # A config could ask for a kernel from the hub.
            options = {"attn_implementation": "eager", "weights_only": True, **options}
        load = getattr(transformers, auto_class).from_pretrained
        return load(name, trust_remote_code=False, **options)
