"""Refusing a draft model whose tokens mean something else."""

from ...domain.checks import brief
from ...domain.errors import HexinferError
from ...domain.model.spec import ModelSpec
from ...ports import OpenTokenizer, Tokenizer

_CURE = "Choose a draft of the model's own family."


def check_same_tokens(
    drafts: Tokenizer | None, targets: Tokenizer | None, draft: ModelSpec, target: ModelSpec
) -> None:
    """Tables may be padded differently, and relations often name their special tokens anew."""
    if drafts is None or targets is None:
        if draft.vocab_size != target.vocab_size:
            raise HexinferError(
                f"The draft has {draft.vocab_size:,} tokens and the model {target.vocab_size:,}, "
                f"and there are not two tokenizers to compare. {_CURE}"
            )
        return
    special = {*drafts.special_ids, *targets.special_ids}
    both_open = isinstance(drafts, OpenTokenizer) and isinstance(targets, OpenTokenizer)

    def spelling(tokenizer: Tokenizer, token: int) -> str:
        if both_open and isinstance(tokenizer, OpenTokenizer):
            return tokenizer.piece(token)
        return tokenizer.decode([token])

    for token in range(min(drafts.vocabulary, targets.vocabulary)):
        theirs, ours = spelling(drafts, token), spelling(targets, token)
        if theirs != ours and token not in special:
            raise HexinferError(
                f"The draft's tokens mean something else: its token {token} is {brief(theirs)}, "
                f"and the model's is {brief(ours)}. {_CURE}"
            )
