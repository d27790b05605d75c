"""A slim model stores the digests of its public backbone's weights and not the weights."""

from typing import Any

import numpy as np

from clvit.errors import UserError
from clvit.storage import store, trees
from clvit.storage.network import checkpoints_in
from clvit.storage.store import Arrays

Note = dict[str, Any]  # The record's "borrowed": "weights", "image_size" and each array's digest.

# Resized positions are sums, whose last bits may differ from one processor to another.
_ALWAYS_STORED = "encoder/positions"


def public_name(weights: str) -> str:
    """Returns `model.weights` as NAME@COMMIT, or raises if no other machine could fetch them."""
    from clvit.models import hub

    if not weights:
        raise UserError("Only a model on a public backbone can be slim, and this one's is its own.")
    checkpoints = [*map(hub.Files, checkpoints_in(weights))]
    for found in checkpoints:
        found.find("config.json")
        if not found.pinned:
            raise UserError(
                f"A slim model names its backbone on the Hugging Face Hub, and {found.source} is a "
                "folder. Save this model whole."
            )
    return "+".join(found.pinned for found in checkpoints)


def split(params: Arrays, weights: str, image_size: int) -> tuple[Arrays, Note]:
    """Returns the parameters that differ from the checkpoint's, and the digests of the others."""
    own, public = trees.flattened(params), _public(weights, image_size)
    digests = {
        path: digest
        for path in sorted(own.keys() & public.keys())
        if not path.endswith(_ALWAYS_STORED)
        and (digest := store.digest_of(own[path])) == store.digest_of(public[path])
    }
    rest = trees.nested({path: leaf for path, leaf in own.items() if path not in digests})
    return rest, {"weights": weights, "image_size": image_size, "digests": digests}


def joined(params: Arrays, note: Note) -> Arrays:
    """Undoes `split`. It fetches the checkpoint unless that is cached."""
    public = _public(note["weights"], note["image_size"])
    for path, digest in note["digests"].items():
        if path not in public or store.digest_of(public[path]) != digest:
            raise UserError(
                f"This copy of {note['weights']} is not the one that the model was made with: its "
                f"{path} differs.\nDelete it from Hugging Face's cache, and it is fetched again."
            )
    return trees.nested({path: public[path] for path in note["digests"]} | trees.flattened(params))


def _public(weights: str, image_size: int) -> dict[str, np.ndarray]:
    from clvit.models import pretrained

    try:
        return trees.flattened(pretrained.params_of(weights, image_size))
    except UserError as error:
        cause = str(error).partition("\n")[0]
        raise UserError(
            f"{cause}\nA slim model does not hold its backbone. Connect to the Hugging Face Hub "
            "once, or set HF_HOME to a cache that has it."
        ) from error
