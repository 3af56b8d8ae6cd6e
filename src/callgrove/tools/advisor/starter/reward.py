"""The reward function. The built-in `reward = "calls"` does much the same, with finer credit."""

import callgrove as cg


def reward(task: cg.Task, episode: cg.Episode) -> cg.Reward:
    reply, expected = episode.reply, task.answer
    if not expected:  # No tool fits, so the right reply is in words.
        correct = bool(reply.content) and not reply.tool_calls and not reply.parse_error
        return cg.Reward(float(correct), correct)
    right = sum(call in reply.tool_calls for call in expected)
    share = right / max(len(expected), len(reply.tool_calls))
    return cg.Reward(share, correct=share == 1, parts={"calls": len(reply.tool_calls)})
