"""FastAPI and torch, as usually written. Its answers have Tripod's shape, so one client checks both."""

import json
import os
from pathlib import Path

import torch
from fastapi import FastAPI, Request
from fastapi.concurrency import run_in_threadpool

from benchmarks.peers import preprocess
from kit import networks
from kit.checks import Run
from kit.contenders import DTYPES, on_device

PEER = json.loads(os.environ["PEER_SERVER"])
torch.set_num_threads(PEER["threads"])
module, order = on_device(networks.module("resnet", Run.current().quick), PEER["device"], PEER["precision"])
app = FastAPI()


@torch.inference_mode()
def predict(data):
    images = torch.from_numpy(preprocess(data))[None].to(PEER["device"], DTYPES[PEER["precision"]], memory_format=order)
    scores, indices = module(images)[0].float().topk(5)
    return [{"index": index, "score": score} for index, score in zip(indices.tolist(), scores.tolist(), strict=True)]


@app.post("/v1/classify")
async def classify(request: Request):
    predictions = await run_in_threadpool(predict, await request.body())
    return {"results": [{"device": PEER["device"], "predictions": predictions}]}


Path(PEER["ready"], str(os.getpid())).touch()
