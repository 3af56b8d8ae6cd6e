"""Valid inputs of every form that callgrove parses."""

import json

CITY = {"type": "string", "enum": ["Oslo"], "default": "Oslo"}
DAYS = {"anyOf": [{"type": "integer"}, {"type": "array", "items": {"type": "List[int]"}}]}
SCHEMA = {"type": "object", "properties": {"city": CITY, "days": DAYS}, "required": ["city"]}
FUNCTION = {"name": "f", "description": "Forecast.", "parameters": SCHEMA}
TOOL = {"type": "function", "function": FUNCTION}
CALL = {"name": "f", "arguments": {"city": "Oslo", "days": [1, 2.5, None]}}
TEXT, ARGUMENTS = json.dumps(CALL), json.dumps(CALL["arguments"])
USER, SAID = {"role": "user", "content": "Oslo?"}, {"role": "assistant", "content": "Warm."}
ENTRY = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": ARGUMENTS}}
CALLED = {"role": "assistant", "content": None, "tool_calls": [ENTRY]}
RESULT = {"role": "tool", "tool_call_id": "c1", "content": "21"}
WORDS = [{"type": "text", "text": "Oslo?"}]

REPLIES = [
    f"<think>\nHm\n</think>\nSo <tool_call>\n{TEXT}\n</tool_call>",
    "<tool_call>\n<function=f>\n<parameter=city>\nOslo\n</parameter>\n"
    "<parameter=days>\n[1, 2]\n</parameter>\n</function>\n</tool_call>",
    f"[THINK]Hm[/THINK][TOOL_CALLS][{TEXT}]",
    f"[TOOL_CALLS]f[CALL_ID]abc123def[ARGS]{ARGUMENTS}",
    f"<|python_tag|>{TEXT}; {json.dumps(ENTRY)}",
    "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>commentary "
    f"to=functions.f <|constrain|>json<|message|>{ARGUMENTS}<|call|>",
    '<|channel>thought Hm<channel|><|tool_call>call:f{city:<|"|>Oslo<|"|>,days:[1,None]}'
    "<tool_call|>",
    "So:\n[f(city='Oslo', days=[1, -2.5, {\"a\": (true, None)}]), f()]",
]


def _sharegpt(*turns):
    return [{"from": role, "value": text} for role, text in turns]


ROWS = [
    {"id": "a", "messages": [USER], "tools": [TOOL], "answer": [CALL], "category": "c"},
    {"messages": [USER, CALLED, RESULT, SAID | {"weight": 0}], "tools": [FUNCTION]},
    {
        "conversations": _sharegpt(("human", "Q"), ("function_call", TEXT), ("observation", "1")),
        "tools": json.dumps([FUNCTION]),
    },
    {
        "conversations": _sharegpt(
            ("system", f"Be brief. <tools>\n{json.dumps(TOOL)}\n</tools> <tool_call>a</tool_call>"),
            ("human", "Q"),
            ("gpt", REPLIES[0]),
            ("tool", "<tool_response>\n21\n</tool_response>"),
        )
    },
    {
        "system": f"SYSTEM: Use them if required -\n{json.dumps(FUNCTION)}",
        "chat": 'USER: Q\n\nASSISTANT: <functioncall> {"name": "f", "arguments": '
        f"'{ARGUMENTS}'}} <|endoftext|>\n\nFUNCTION RESPONSE: 21",
    },
    {
        "id": "simple_python_0",
        "question": [[USER]],
        "function": [FUNCTION],
        "ground_truth": [{"f": {"city": ["Oslo", ""]}}],
    },
    {
        "query": "Q",
        "tools": [{"name": "f", "parameters": {"city": {"type": "str, optional"}}}],
        "answers": json.dumps([CALL]),
    },
    {"prompt": [USER], "data_source": "gsm8k", "reward_model": {"ground_truth": "7"}},
    {"responses_create_params": {"input": [USER], "instructions": "Be brief.", "tools": [TOOL]}},
    {"question": "Q", "answer": "So.\n#### 1,200", "split_key": 1},
    {"problem": "P", "solution": r"So $\boxed{\frac{1}{2}}$.", "type": "Algebra"},
    {"instruction": "Add.", "input": "1 2", "output": "3", "history": [["A", "B"]]},
    {"chosen": "\n\nHuman: Q\n\nAssistant: A", "rejected": "\n\nHuman: Q\n\nAssistant: B"},
    {"prompt": "Q", "chosen": [CALLED], "rejected": [SAID], "margin": 1, "tools": [TOOL]},
    {"input": {"messages": [USER]}, "preferred_output": [SAID], "non_preferred_output": [CALLED]},
    {"prompt": "Q", "tools": [TOOL], "answer": {"choices": [{"message": CALLED}]}},
    {"prompt": "Q", "tools": [TOOL], "answer": REPLIES[1]},
    {"prompt": "<image>Q", "images": ["a.png"], "label": "red"},
    {"messages": [USER | {"content": [{"type": "image", "path": "a.png"}, *WORDS]}]},
]

SETTINGS = {
    "model": "a/b",
    "algorithm": "ppo",
    "steps": 3,
    "data": {"train": ["a.jsonl"], "encoding": "cp1252", "columns": {"prompt": "q"}},
    "optim": {"lr": 1e-5, "betas": [0.9, 0.95], "warmup": 2},
    "reward": ["gsm8k", {"use": "length", "free": 200}],
    "loss": {"use": "clipped", "kl": 0.1},
    "chat": {"options": {"enable_thinking": False}},
    "policies": {"rival": {"trainable": True}},
    "lora.rank": 8,
}
YAML = """\
model: !!str a/b
optim: &rates {lr: 1e-5, warmup: !!int 2}
critic: {<<: *rates}
out: !!timestamp 2026-01-01
recompute: !!bool yes
data:
  train: [a.jsonl]
  system: |
    Be brief.
"""

ACTOR = "actor_rollout_ref.actor"
COMMANDS = [
    f"""verl.trainer.main_ppo actor_rollout_ref.model.path=a/b data.train_files=['a','b']
    algorithm.adv_estimator=grpo data.train_batch_size=64 {ACTOR}.optim.betas=[0.9,0.95]
    {ACTOR}.ppo_mini_batch_size=${{data.train_batch_size}} {ACTOR}.use_kl_loss=True
    custom_reward_function.path=code.py +custom_reward_function.reward_kwargs={{a:1,b:[2]}}
    trainer.logger=[console,wandb] trainer.nnodes=2 actor_rollout_ref.model.lora_rank=8
    {ACTOR}.strategy=megatron {ACTOR}.megatron.tensor_model_parallel_size=2
    --config-path=. --config-name own""",
    """--nnodes=1 --nproc_per_node=2 verl.trainer.fsdp_sft_trainer model.partial_pretrain=a/b
    data.train_files=a data.prompt_dict_keys=[q] +data.apply_chat_template_kwargs.a=1
    optim.lr=${oc.select:lr,1e-5} optim.min_lr=1e-6 trainer.default_local_dir=out""",
    """openrlhf.cli.train_ppo_ray --pretrain a/b --prompt_data c/d@e,f.jsonl --max_samples 9
    --prompt_data_probs 0.5,0.5 --remote_rm_url code.py --eps_clip_low_high 0.2 0.3
    --vllm_num_engines 2 --colocate_all_models --generate_max_len=64 --overlong_buffer_len 8
    --lora_rank 8 --target_modules q k --advantage_estimator gae --actor_num_nodes 2""",
    """--num_gpus 2 --num_nodes 2 openrlhf.cli.train_dpo --pretrain a/b --dataset a.json
    --beta 0.1 --ipo --zero_stage 3 --ring_attn_size 2 --chosen_key good --save_path out""",
]
SCRIPTS = [
    """#!/bin/bash
set -x; export N=${N:-4} NAME=$(touch ran) OTHER=`touch ran`
if [ -z "$1" ]; then MODEL="a/b"; fi
ARGS=(data.train_batch_size=$((N * (2 + 1))) "trainer.project_name=${MODEL//a/c}")
ARGS+=(custom_reward_function.path=$(pwd)/code.py)
python3 -m verl.trainer.main_ppo actor_rollout_ref.model.path=$MODEL \\
  "${ARGS[@]}" data.train_files="['$HOME/a']" $@ 2>&1 | tee log
""",
    """read -r -d '' more <<EOF
openrlhf.cli.train_sft --pretrain a/b --input_template $'Q: {}\\n'
EOF
srun bash -c "deepspeed --include localhost:0,1 --module $more --dataset a.json"
""",
]
HYDRA = {
    "data": {"train_files": ["a"], "train_batch_size": 8, "apply_chat_template_kwargs": {"a": 1}},
    "actor_rollout_ref": {
        "model": {"path": "a/${trainer.project_name}", "target_modules": ["q"], "lora_rank": 8},
        "actor": {"ppo_mini_batch_size": "${data.train_batch_size}", "optim": {"lr": 1e-6}},
    },
    "trainer": {"project_name": "p", "logger": ["wandb"], "default_local_dir": "out"},
}

_SAMPLING = {"model": "m", "temperature": 0.5, "top_p": 0.9, "stream": False}
_GEMINI = {
    "systemInstruction": {"parts": [{"text": "Be brief."}]},
    "contents": [
        {"role": "user", "parts": [{"text": "Oslo?"}]},
        {"role": "model", "parts": [{"functionCall": {"name": "f", "args": CALL["arguments"]}}]},
        {"parts": [{"functionResponse": {"name": "f", "response": {"result": 21}}}]},
    ],
    "tools": [{"functionDeclarations": [FUNCTION]}],
    "generationConfig": {"maxOutputTokens": 9, "topK": 2, "stopSequences": ["x"]},
}
REQUESTS = {
    "/v1/chat/completions": {
        "messages": [USER | {"content": WORDS}, CALLED, RESULT],
        "tools": [TOOL],
        "stop": "x",
        "seed": 1,
        "stream_options": {"include_usage": True},
        **_SAMPLING,
    },
    "/v1/responses": {
        "input": [
            USER,
            {"type": "function_call", "call_id": "c1", **ENTRY["function"]},
            {"type": "function_call_output", "call_id": "c1", "output": "21"},
        ],
        "instructions": "Be brief.",
        "tools": [{"type": "function", "strict": True, **FUNCTION}],
        **_SAMPLING,
    },
    "/v1/messages": {
        "system": WORDS,
        "messages": [
            USER,
            SAID | {"content": [{"type": "tool_use", "id": "c1", "name": "f", "input": {"a": 1}}]},
            USER | {"content": [{"type": "tool_result", "tool_use_id": "c1", "content": WORDS}]},
        ],
        "tools": [{"name": "f", "input_schema": SCHEMA}],
        "max_tokens": 9,
        **_SAMPLING,
    },
    "/v1beta/models/m:generateContent": _GEMINI,
    "/v1beta/models/m:streamGenerateContent": _GEMINI,
}
