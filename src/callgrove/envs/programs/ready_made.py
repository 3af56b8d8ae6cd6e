"""The commands that point well-known coding agents at our endpoint, and at nothing else.

Each turns off what contacts its makers, and the side requests, such as for a title, that would be
trained on as part of the task. The sandbox takes the place of each one's own permissions.
"""

import json
import shlex
import shutil
from dataclasses import dataclass, field

from callgrove.envs.programs.installed import needs_of
from callgrove.envs.programs.running import Command
from callgrove.errors import InputError


@dataclass(frozen=True)
class ReadyMade:
    install: str
    command: str
    variables: dict[str, str] = field(default_factory=dict)
    files: dict[str, object] = field(default_factory=dict)
    """JSON files in its home."""

    def command_with(self, name: str, arguments: str, *, on_the_host: bool) -> Command:
        """`on_the_host` says that no image can have the program instead."""
        program = self.command.split()[0]
        if on_the_host and not shutil.which(program):
            raise InputError(f"`{program}` is not on the PATH. Install it: {self.install}")
        steps = ['export HOME="$SCRATCH/home"', 'mkdir -p "$HOME"']
        steps += [f"export {key}={shlex.quote(value)}" for key, value in self.variables.items()]
        for path, content in self.files.items():
            steps.append(f'mkdir -p "$(dirname "$HOME/{path}")"')
            steps.append(f'printf %s {shlex.quote(json.dumps(content))} >"$HOME/{path}"')
        text = " && ".join([*steps, f"exec {self.command} {arguments}"])
        return Command(text, name, needs_of(f"{program} {arguments}", data=False), True)


_CODEX_PROVIDER = "{name='callgrove', base_url='$OPENAI_BASE_URL', env_key='OPENAI_API_KEY', \
stream_idle_timeout_ms=86400000}"
_OPENCODE_PROVIDER = {
    "npm": "@ai-sdk/openai-compatible",
    "options": {
        "baseURL": "{env:OPENAI_BASE_URL}",
        "apiKey": "{env:OPENAI_API_KEY}",
        "timeout": False,
    },
    "models": {"policy": {}},
}

AGENTS = {
    "claude_code": ReadyMade(
        "npm install -g @anthropic-ai/claude-code",
        "claude --print --model policy --dangerously-skip-permissions",
        {
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "IS_SANDBOX": "1",  # Without it, root may not skip the permissions.
            "ENABLE_TOOL_SEARCH": "false",  # Each tool that is found would change the prefix.
            "API_TIMEOUT_MS": "86400000",
        },
    ),
    "codex": ReadyMade(
        "npm install -g @openai/codex",
        "codex exec --model policy --skip-git-repo-check "
        "--dangerously-bypass-approvals-and-sandbox "
        f'-c model_provider=callgrove -c "model_providers.callgrove={_CODEX_PROVIDER}" '
        "-c web_search=disabled -c analytics.enabled=false -c features.plugins=false",
    ),
    "gemini_cli": ReadyMade(
        "npm install -g @google/gemini-cli",
        "gemini --model policy --yolo",
        {"GEMINI_CLI_TRUST_WORKSPACE": "true", "GEMINI_CLI_NO_RELAUNCH": "true"},
        {
            ".gemini/settings.json": {
                "security": {"auth": {"selectedType": "gemini-api-key"}},
                "privacy": {"usageStatisticsEnabled": False},
                "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
                "model": {"skipNextSpeakerCheck": True, "disableLoopDetection": True},
            }
        },
    ),
    "opencode": ReadyMade(
        "npm install -g opencode-ai",
        "opencode run --model callgrove/policy --title task",
        {"OPENCODE_DISABLE_MODELS_FETCH": "1", "OPENCODE_DISABLE_LSP_DOWNLOAD": "1"},
        {
            ".config/opencode/opencode.json": {
                "provider": {"callgrove": _OPENCODE_PROVIDER},
                "permission": "allow",
                "autoupdate": False,
                "share": "disabled",
            }
        },
    ),
    "mini_swe_agent": ReadyMade(
        "uv tool install mini-swe-agent",
        'mini --model openai/policy --yolo --exit-immediately --task="$(cat)"',
        {
            "MSWEA_CONFIGURED": "true",
            "MSWEA_COST_TRACKING": "ignore_errors",
            "MSWEA_MODEL_RETRY_STOP_AFTER_ATTEMPT": "1",
            "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        },
    ),
}


def agent_command(run: str, arguments: str, *, on_the_host: bool) -> Command:
    """`run` is a ready-made agent's name, or any shell command."""
    if run in AGENTS:
        return AGENTS[run].command_with(run, arguments, on_the_host=on_the_host)
    return Command.of(f"{run} {arguments}".strip())
