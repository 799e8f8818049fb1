"""Calls a tool and answers from its result: python call_tools.py [BASE_URL]

It needs the openai package, and a server: spanwise serve HuggingFaceTB/SmolLM2-360M-Instruct
"""

import sys
from typing import Literal

from openai import OpenAI, pydantic_function_tool
from pydantic import BaseModel

DEGREES = {"Oslo": 4, "Lima": 22}


class Temperature(BaseModel):
    """Gives the temperature in a city."""

    city: Literal["Oslo", "Lima"]


client = OpenAI(base_url=sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:8000/v1", api_key="none")
options = {"model": client.models.list().data[0].id, "temperature": 0, "max_tokens": 60}
messages = [{"role": "user", "content": "How warm is it in Lima?"}]

tools = [pydantic_function_tool(Temperature)]
reply = client.chat.completions.parse(
    messages=messages, tools=tools, tool_choice="required", parallel_tool_calls=False, **options
)
messages.append(reply.choices[0].message)
for call in reply.choices[0].message.tool_calls:
    city = call.function.parsed_arguments.city
    print(f"{call.function.name}({city!r})")
    messages.append({"role": "tool", "tool_call_id": call.id, "content": f"It is {DEGREES[city]} degrees in {city}."})

messages.append({"role": "user", "content": "So how warm is it? Say it in plain words."})  # a small model needs telling
print(client.chat.completions.create(messages=messages, **options).choices[0].message.content)
