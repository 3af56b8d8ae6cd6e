"""Signs of trouble in what the model writes, and in scoring it."""

from callgrove.runs.findings.history import Advice, History


def length_growth(history: History) -> Advice:
    """Longer replies that are also more often right are what some tasks call for."""
    before, now = history.first[0].get("replies/tokens", 0), history.now("replies/tokens")
    was, is_now = history.at_first("reward/mean"), history.now("reward/mean")
    better = history.now("reward/correct") > history.at_first("reward/correct") + 0.05
    # With no verdicts, longer may be better, so it takes more.
    judged = "reward/correct" in history.first[0]
    if now > (1.5 if judged else 2) * before + 5 and is_now > was and not better:
        verdict = "no more are correct" if judged else "the reward has no verdict to check them by"
        return (
            f"replies have grown from {before:.0f} to {now:.0f} tokens, and the reward from "
            f"{was:.3f} to {is_now:.3f}, while {verdict}.",
            "Check whether `reward` pays for length. Set shaping.overlong=0.2, or add the "
            "`length` reward to it.",
        )
    return None


def truncation(history: History) -> Advice:
    if not (share := history.now("replies/truncated")) > 0.5:
        return None
    limit, before = history.config.sampling.max_tokens, history.first[0].get("replies/truncated", 0)
    evidence = f"{share:.0%} of recent replies are cut off at {limit} tokens"
    if before < share / 2:
        return f"{evidence}, against {before:.0%} at first.", (
            "Training has made them longer. Mend any other finding first; then set "
            "shaping.overlong=0.2, or raise sampling.max_tokens."
        )
    return f"{evidence}.", room_for_replies(limit)


def room_for_replies(limit: int) -> str:
    return f"Raise sampling.max_tokens, to {4 * limit} for a start."


def parse_failures(history: History) -> Advice:
    share = history.now("replies/malformed")
    if share > 0.5 and share > history.now("replies/truncated") + 0.25:
        return f"{share:.0%} of recent replies have a call that cannot be read.", (
            "See one with `callgrove play`. If its syntax is right, set `parser` or chat.template. "
            "If not, start from algorithm=sft, or add the `format` reward."
        )
    return None


def unscored(history: History) -> Advice:
    failed, scored = history.now("episodes/unscored"), history.now("episodes/scored")
    if failed > 0.25 * (failed + scored):
        return f"{failed / (failed + scored):.0%} of recent episodes are unscored.", (
            "Their errors are in `callgrove ui`. Mend the rollout or the reward, or raise "
            "limits.rollout_seconds, limits.reward_seconds or sampling.max_prompt_tokens."
        )
    return None


def tools_not_shown(history: History) -> Advice:
    if (share := history.now("tools/expected_not_shown")) > 0.25:
        evidence = f"{share:.0%} of recent episodes were not shown a tool that they should call."
        return evidence, "Raise rollout.k, or train the retriever with algorithm=retriever."
    return None
