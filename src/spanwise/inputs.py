"""An import path of vLLM's."""

from spanwise.prompts.forms import EmbedsPrompt, PartsPrompt, PromptType, TextPrompt, TokensPrompt

__all__ = ["EmbedsPrompt", "PartsPrompt", "PromptType", "TextPrompt", "TokensPrompt"]
