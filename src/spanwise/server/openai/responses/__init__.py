"""The stateless part of OpenAI's Responses API, which is translated to chat completions."""
