"""Both towers as one SentenceTransformer, whose Router sends images to one and texts to the other."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from vtssl.errors import needs_extra
from vtssl.export.agreement import check_agrees, refusing_failures
from vtssl.network.model import Model
from vtssl.network.towers.lower_case import is_lower_case
from vtssl.network.towers.networks import quiet

_KIND = "sentence-transformers"


def save_as_router(model: Model, folder: Path) -> None:
    with needs_extra(_KIND):
        from sentence_transformers import SentenceTransformer
        from sentence_transformers.base.modules import Router

        from vtssl.export.routes import image_route, text_route, update_json
    with quiet(), refusing_failures(model, _KIND):
        # sentence-transformers takes a backbone only from a folder.
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            routes = {
                "text": text_route(model, Path(scratch, "text")),
                "image": image_route(model, Path(scratch, "image")),
            }
            prompt = model.needed_text_tower().tokenizer.prompt
            # encode_query and encode_document look for prompts of their own. Images take none.
            prompts = dict.fromkeys(("text", "query", "document"), prompt) if prompt else None
            whole = SentenceTransformer(
                modules=[Router(routes)],
                prompts=prompts,
                default_prompt_name="text" if prompt else None,
                similarity_fn_name="cosine",
                device="cpu",
            )
            whole.save(str(folder), create_model_card=False)
            del whole, routes
        if is_lower_case(model.needed_text_tower().tokenizer.inner):
            # For the architectures, such as Qwen2, whose tokenizer is built anew whatever class was saved.
            update_json(next(folder.glob("text_*/sentence_bert_config.json")), do_lower_case=True)
        again = SentenceTransformer(str(folder), device="cpu", local_files_only=True)
        encode: Any = partial(again.encode, convert_to_tensor=True, show_progress_bar=False)
        check_agrees(model, _KIND, encode, encode)
