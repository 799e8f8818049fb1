"""The stateless part of OpenAI's Responses API, as a translation onto chat."""
