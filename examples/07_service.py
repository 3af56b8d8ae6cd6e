"""Train from another process, which needs neither torch nor the model. First start the service:

callgrove serve HuggingFaceTB/SmolLM2-135M-Instruct --train out=runs/served sampling.max_tokens=8
"""

import sys
from concurrent.futures import ThreadPoolExecutor

from openai import OpenAI

from callgrove.client import Client


def play(service: Client, number: int) -> None:
    with service.episode(group=f"double {number}") as episode:
        model = OpenAI(base_url=episode.base_url, api_key=episode.api_key)
        question = [{"role": "user", "content": f"What is twice {number}? Give just the number."}]
        said = model.chat.completions.create(model="policy", messages=question).choices[0].message
        right = said.content.strip(" .") == str(2 * number)
        episode.reward(0.5 * right + 0.5 * (str(2 * number) in said.content), correct=right)


def main(url: str = "http://127.0.0.1:8000", steps: int = 10) -> None:
    service = Client(url)
    with ThreadPoolExecutor(32) as pool:
        for step in range(steps):
            numbers = [4 * step + n for n in range(4)] * 8
            list(pool.map(play, [service] * len(numbers), numbers))
            print(service.update()["reward/mean"])


if __name__ == "__main__":
    main(*sys.argv[1:])
