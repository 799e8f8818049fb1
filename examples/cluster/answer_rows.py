"""Answers a data set of questions on two replicas, on the cluster at RAY_ADDRESS or on a private one."""

from spanwise import SamplingParams
from spanwise.ray import chat, ray_session

countries = ["France", "Japan", "Egypt", "Italy", "Peru", "Kenya"]

with ray_session() as ray:
    answers = chat(
        ray.data.from_items([{"country": country} for country in countries]),
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        SamplingParams(temperature=0, max_tokens=12),
        messages=lambda row: [{"role": "user", "content": f"What is the capital of {row['country']}?"}],
        num_replicas=2,
        batch_size=2,
    )
    for row in answers.iter_rows():
        print(row["country"], "->", row["error"] or row["generated_text"])
