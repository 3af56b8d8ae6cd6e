"""Ready rollouts and tasks. An environment is an async function of a task and a context."""

from inspect import iscoroutinefunction

from callgrove.envs.adapters.arena import textarena
from callgrove.envs.adapters.gym import gym
from callgrove.envs.adapters.mcp_client import mcp_server
from callgrove.envs.adapters.nemo import nemo_gym
from callgrove.envs.adapters.open_env import openenv
from callgrove.envs.adapters.reasoning import reasoning_gym
from callgrove.envs.adapters.skyrl import skyrl_gym
from callgrove.envs.adapters.tasksets import verifiers
from callgrove.envs.agents import agent
from callgrove.envs.benchmarks.bfcl import bfcl
from callgrove.envs.benchmarks.tau2 import tau2
from callgrove.envs.built_in.bandit import bandit
from callgrove.envs.built_in.coding import coding
from callgrove.envs.built_in.countdown import countdown
from callgrove.envs.built_in.frozen_lake import frozen_lake
from callgrove.envs.built_in.household import household
from callgrove.envs.built_in.python_math import python_math
from callgrove.envs.built_in.repository import repository
from callgrove.envs.built_in.search import search
from callgrove.envs.built_in.shop import shop
from callgrove.envs.built_in.sokoban import sokoban
from callgrove.envs.built_in.sql import sql
from callgrove.envs.built_in.sudoku import sudoku
from callgrove.envs.memory import summary, window
from callgrove.envs.programs.rollouts import (
    claude_code,
    codex,
    gemini_cli,
    mini_swe_agent,
    opencode,
    program,
)
from callgrove.envs.rollouts import shortlisted, single_turn, tools, varied
from callgrove.envs.shortlist import by_keywords, by_retriever
from callgrove.envs.workflows import chain, debate, mixture, tree_search
from callgrove.envs.worlds.babyai import babyai
from callgrove.envs.worlds.harbor import harbor
from callgrove.envs.worlds.miniwob import miniwob
from callgrove.envs.worlds.swe_bench import swe_bench
from callgrove.envs.worlds.text_games import alfworld, textworld
from callgrove.util.sandbox import Sandbox

__all__ = [
    "Sandbox",
    "agent",
    "alfworld",
    "babyai",
    "bandit",
    "bfcl",
    "by_keywords",
    "by_retriever",
    "chain",
    "claude_code",
    "codex",
    "coding",
    "countdown",
    "debate",
    "frozen_lake",
    "gemini_cli",
    "gym",
    "harbor",
    "household",
    "mcp_server",
    "mini_swe_agent",
    "miniwob",
    "mixture",
    "nemo_gym",
    "opencode",
    "openenv",
    "program",
    "python_math",
    "reasoning_gym",
    "repository",
    "search",
    "shop",
    "single_turn",
    "skyrl_gym",
    "sokoban",
    "sql",
    "sudoku",
    "summary",
    "swe_bench",
    "tau2",
    "textarena",
    "textworld",
    "tools",
    "tree_search",
    "varied",
    "verifiers",
    "window",
]

ROLLOUTS = {"single_turn": single_turn, "shortlist": shortlisted}
ROLLOUTS |= {name: globals()[name] for name in __all__ if iscoroutinefunction(globals()[name])}
"""What the `rollout` setting can name: each async function above. The first is the default."""
