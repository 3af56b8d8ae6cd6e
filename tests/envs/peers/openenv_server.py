"""A real OpenEnv server with room for two sessions: `python FILE PORT text|json|tools`."""

import sys

import uvicorn
from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation


class Said(Action):
    message: str


class Guess(Action):
    number: int


class Heard(Observation):
    text: str


class Repeat(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None, **options):
        self.wanted = seed
        return Heard(text=f"Say {seed}.")

    def step(self, action, **options):
        given = str(action.message if isinstance(action, Said) else action.number)
        if given == "13":
            raise RuntimeError("unlucky")
        right = given == str(self.wanted)
        return Heard(text="No.", reward=right - 0.25, done=right, metadata={"success": right})


class Adder(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        (server := FastMCP("adder")).tool(name="add")(lambda a, b: a + b)
        super().__init__(server)

    def reset(self, **options):
        return Observation()

    def _step_impl(self, action, **options):
        return Observation()


kinds = {
    "text": (Repeat, Said, Heard),
    "json": (Repeat, Guess, Heard),
    "tools": (Adder, CallToolAction, CallToolObservation),
}
app = create_fastapi_app(*kinds[sys.argv[2]], max_concurrent_envs=2)
uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="critical")
