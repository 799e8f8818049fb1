"""One step of a GUI agent: python gui_agent.py THUDM/cogagent-9b-20241220 screenshot.png "Mark all mail as read"

With no arguments it uses the tests' tiny model, whose weights are random, so its reply cannot be parsed as an action.
"""

import sys
from pathlib import Path

from PIL import Image

from spanwise import LLM, SamplingParams, cogagent

TINY = Path(__file__).parent.parent / "tests" / "data" / "glm4v-tiny"
model, path, task = sys.argv[1:] or (TINY, TINY / "case.png", "Open the mail")
screenshot = Image.open(path)

prompt = {"prompt": cogagent.write_prompt(task, platform="Mac"), "multi_modal_data": {"image": screenshot}}
(result,) = LLM(model).generate(prompt, SamplingParams(temperature=0.2, max_tokens=256))
try:
    reply = cogagent.parse_reply(result.outputs[0].text)
except ValueError as error:
    print(f"No action: {error}")
else:
    print(reply.action, reply.operation)
    if reply.operation.box:
        print("At pixel", reply.operation.box.centre(screenshot.size))
        cogagent.draw(screenshot, reply.operation).save("action.png")
