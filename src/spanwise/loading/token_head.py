"""Makes a classifier of a language model's logits for a few tokens, as rerankers such as Qwen3-Reranker are trained.

vLLM declares one with `classifier_from_token` in the config, and sentence-transformers with a LogitScore module.
"""

from typing import Any

from spanwise.core.errors import CheckpointError
from spanwise.layers.weights import Weights
from spanwise.loading.sentence_transformers import SentenceModules
from spanwise.models.model import Model, labels_of
from spanwise.prompts.tokenizers.tokenizer import Tokenizer
from spanwise.readouts.pooling import Recipe, TokenHead
from spanwise.utils import checks

DIFFERENCE, EACH = "from_2_way_softmax", "no_post_processing"


def declared_tokens(config: dict[str, Any]) -> list[str]:
    tokens = config.get("classifier_from_token")
    return [] if tokens is None else checks.strings("classifier_from_token", tokens)


def with_lm_head(config: dict[str, Any], weights: Weights) -> dict[str, Any]:
    """The config to build from. vLLM's recipe names a classifier's architecture for a language model's weights."""
    if not declared_tokens(config) or weights.has("score.weight"):
        return config
    names = config.get("architectures") or []
    return config | {"architectures": [name.replace("ForSequenceClassification", "ForCausalLM") for name in names]}


def token_recipe(
    model: Model, config: dict[str, Any], modules: SentenceModules, tokenizer: Tokenizer | None, vocab_size: int
) -> Recipe | None:
    """The recipe for the logits, with no activation. It is None unless the checkpoint declares such a head."""
    if (tokens := declared_tokens(config)) and model.classifier is None:
        head = _from_tokens(config, tokens, tokenizer)
    elif (saved := modules.logit_score) is not None:
        true = checks.integer("LogitScore's true_token_id", saved.get("true_token_id"), 0, vocab_size - 1)
        false = checks.optional_integer("LogitScore's false_token_id", saved.get("false_token_id"), 0, vocab_size - 1)
        head = TokenHead((true,), false)
    else:
        return None
    if model.lm_head is None:
        raise CheckpointError("classifier_from_token and LogitScore read the LM head: use a checkpoint that has one.")
    width, named = len(head.ids), labels_of(config)
    if not config.get("id2label") or len(named) != width:
        named = tokens[-width:] or labels_of({"num_labels": width})
    return Recipe(("lasttoken",), [], width, "identity", labels=tuple(named), token_head=head)


def _from_tokens(config: dict[str, Any], tokens: list[str], tokenizer: Tokenizer | None) -> TokenHead:
    if tokenizer is None:
        raise CheckpointError("classifier_from_token needs the tokenizer: leave out skip_tokenizer_init.")
    ids = tokenizer.convert_tokens_to_ids(tokens)
    for token, found in zip(tokens, ids, strict=True):
        if found is None or tokenizer.convert_ids_to_tokens(found) != token:
            raise checks.refusal(
                "classifier_from_token",
                f"classifier_from_token names {checks.shown(token)}, which is not a token",
                "spell it as the vocabulary does",
            )
    method = checks.choice("method", config.get("method"), (None, DIFFERENCE, EACH))
    if not config.get("is_original_qwen3_reranker") and (method == EACH or (method is None and len(ids) != 2)):
        return TokenHead(tuple(ids))
    if len(ids) != 2:
        raise checks.refusal(
            "classifier_from_token",
            f"classifier_from_token has {len(ids)} tokens, and the method {DIFFERENCE} takes two",
            "list the false token, and then the true one",
        )
    return TokenHead((ids[1],), ids[0])
