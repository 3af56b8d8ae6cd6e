"""NeMo Gym's own example of a server with state, without its head server: `python FILE PORT`."""

import sys

import uvicorn
from nemo_gym.server_utils import ServerClient
from resources_servers.example_session_state_mgmt import app as example

port = int(sys.argv[1])
config = example.StatefulCounterResourcesServerConfig(
    host="127.0.0.1", port=port, entrypoint="", name="counter"
)
server = example.StatefulCounterResourcesServer(
    config=config, server_client=ServerClient.model_construct()
)
uvicorn.run(server.setup_webserver(), host="127.0.0.1", port=port, log_level="critical")
