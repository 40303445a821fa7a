"""Where a sequence classifier reads its score, and the pad id that this depends on."""

from collections.abc import Sequence

import numpy as np

from jaxrlhf.hf.folder import ModelFolder


def last_unpadded(ids: Sequence[int] | np.ndarray, pad_id: int | None) -> int:
    """Transformers' rule for decoders: the last token that is not the pad id."""
    return next((index for index in reversed(range(len(ids))) if ids[index] != pad_id), 0)


def harmless_pad_id(folder: ModelFolder) -> int:
    """An id within the embedding that ends no sequence, so that Transformers reads the last token as we do."""
    tokenizer = folder.tokenizer.hf
    endings = set(folder.stop_ids())
    special = [tokenizer.pad_token_id, tokenizer.bos_token_id, *tokenizer.added_tokens_decoder]
    endings |= {tokenizer.unk_token_id, tokenizer.sep_token_id} - {tokenizer.pad_token_id, tokenizer.bos_token_id}
    for index in special:
        if index is not None and index < folder.vocab_size and index not in endings:
            return index
    # No special token is free, as in GPT-2. A token spelt with the tokenizer's mark for a space never stands in text
    # as it is spelt, so declaring it special changes no text's ids. The longest is the least likely to end one.
    ordinary = {token: index for token, index in tokenizer.get_vocab().items() if index < folder.vocab_size}
    ordinary = {token: index for token, index in ordinary.items() if index not in endings}
    return ordinary[max(ordinary, key=lambda token: (token.startswith(("Ġ", "▁")), len(token), token))]
