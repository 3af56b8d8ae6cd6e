#!/bin/sh
# Train on a file of tasks whose tools are in a catalogue, showing the two that fit each request.
# Further settings are passed on: sh examples/02_command_line.sh steps=20 lora.rank=8
set -e
here=$(dirname "$0")

callgrove score "$here/data/calls.jsonl" "$here/data/replies.jsonl" data.tools="$here/data/tools.json"

callgrove train \
    data.train="$here/data/calls.jsonl" data.tools="$here/data/tools.json" data.held_out=2 \
    rollout=shortlist rollout.k=2 \
    steps=3 tasks_per_step=4 sampling.max_tokens=32 "$@"
