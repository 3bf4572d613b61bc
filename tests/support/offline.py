"""What lets the examples run on tiny models, with no download."""

import itertools
import string
from contextlib import nullcontext
from types import SimpleNamespace


def save_tokenizer(folder):
    """Each letter is a token, and so is the space."""
    import tokenizers
    import transformers

    ids = {token: id for id, token in enumerate(["?", " ", *string.ascii_lowercase])}
    letters = tokenizers.Tokenizer(tokenizers.models.BPE(ids, [], unk_token="?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(folder)


def in_this_process(_):
    """Two new processes would each take longer to import Transformers than to train."""
    pool = SimpleNamespace(starmap=lambda function, calls, **_: list(itertools.starmap(function, calls)))
    return SimpleNamespace(Pool=lambda *_, **__: nullcontext(pool))
