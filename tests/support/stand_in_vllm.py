"""Stands in for vLLM where its CPU build shows nothing, since that neither frees memory nor measures it.

It is started with vLLM's arguments and a folder. It appends its start and each call to `journal.jsonl` there, and is
healthy unless the folder has a file `slow`. Like vLLM, it exits if its model is gone by then.
A file `context` holds the context that it finds room for.
"""

import json
import os
import sys
from pathlib import Path

from aiohttp import web

FOLDER, ARGUMENTS = Path(sys.argv[1]), sys.argv[2:]
FLAGS = dict(argument.split("=", 1) for argument in ARGUMENTS if "=" in argument)
CONTEXT = int((FOLDER / "context").read_text()) if (FOLDER / "context").exists() else 512
state = {"weights": FLAGS["--model"], "freed": set(), "weight_version": ""}


def note(**entry):
    with (FOLDER / "journal.jsonl").open("a") as journal:
        print(json.dumps(entry), file=journal)


async def answer(request):
    body = await request.json() if request.can_read_body else {}
    match request.path:
        case "/health" if not (FOLDER / "slow").exists() and not Path(FLAGS["--model"]).is_dir():
            os._exit(1)
        case "/health":
            return web.Response(status=503 if (FOLDER / "slow").exists() else 200)
        case "/v1/models":
            return web.json_response({"data": [{"id": FLAGS["--model"], "max_model_len": CONTEXT}]})
        case "/is_sleeping":
            return web.json_response({"is_sleeping": bool(state["freed"])})
        case "/weight_info":
            return web.json_response({"weight_version": state["weight_version"]})
        case "/update_weight_version":
            state["weight_version"] = body["new_version"]
        case "/sleep":
            state["freed"] = {"weights", "kv_cache"}
            if request.query["level"] == "2":
                state["weights"] = None
        case "/wake_up":
            state["freed"] -= set(request.query.getall("tags", state["freed"]))
        case "/collective_rpc" if "weights" not in state["freed"]:
            state["weights"] = body["kwargs"]["weights_path"]
        case "/v1/completions":
            note(route=request.path, weights=None if state["freed"] else state["weights"], model=body["model"])
            choice = {"token_ids": [2], "logprobs": {"token_logprobs": [0.0]}}
            return web.Response(text=f"data: {json.dumps({'choices': [choice]})}\n\n")
    note(route=request.path_qs, **body)
    return web.json_response({})


note(route="start", arguments=ARGUMENTS, pid=os.getpid())
application = web.Application()
application.router.add_route("*", "/{route:.*}", answer)
if "--uds" in FLAGS:
    web.run_app(application, path=FLAGS["--uds"], print=None)
else:
    web.run_app(application, host="127.0.0.1", port=int(FLAGS["--port"]), print=None)
