"""Does an agent of the OpenAI Agents SDK get better, with its file unchanged?

    pip install openai-agents && python benchmarks/existing_agent.py

Running it again continues it.
"""

import json
import runpy
import sys
from pathlib import Path

from learning import finish, report, strict

AGENTS = Path(__file__).parent.parent / "examples" / "agents"
# Without `recompute` the gradient is the same, and a step is faster.
SETTINGS = {"recompute": False, "micro_batch_tokens": 2048, "checkpoint.keep": 1}


def main() -> None:
    sys.path.insert(0, str(AGENTS))
    example = runpy.run_path(str(AGENTS / "train.py"))
    settings = example["settings"](f"{AGENTS / 'with_openai_agents.py'}:run")
    finish(warm := Path("runs", "existing-agent-warm"), example["warm_start"]() | SETTINGS)
    finish(
        out := Path("runs", "existing-agent"),
        settings | SETTINGS | {"model": warm, "algorithm": "grpo"},
    )
    print(json.dumps(report(out, [strict])))


if __name__ == "__main__":
    main()
