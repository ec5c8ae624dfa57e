"""The other servers, as their own manuals would have them. `servers.py` starts this with its choices in PEER."""

import io
import json
import os

import numpy as np
from PIL import Image

PEER = json.loads(os.environ.get("PEER", "{}"))
MEAN, STD = np.array([0.485, 0.456, 0.406], np.float32), np.array([0.229, 0.224, 0.225], np.float32)


def preprocess(data):
    image = Image.open(io.BytesIO(data)).convert("RGB")
    width, height = (side * 256 // min(image.size) for side in image.size)
    left, top = (width - 224) // 2, (height - 224) // 2
    image = image.resize((width, height), Image.Resampling.BICUBIC).crop((left, top, left + 224, top + 224))
    return ((np.asarray(image, np.float32) / 255 - MEAN) / STD).transpose(2, 0, 1)


def best_five(logits):
    scores = np.exp(logits - logits.max())
    scores /= scores.sum()
    return {"predictions": [{"index": int(i), "score": float(scores[i])} for i in np.argsort(-scores)[:5]]}


def engine(path, threads, spin=True):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", str(int(spin)))
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda tensors: session.run(None, {name: np.stack(tensors)})[0]


def classify(run, given):
    """Both servers hand over a list when they batch, and one body when they do not."""
    answers = [best_five(row) for row in run([*map(preprocess, given if PEER["batch"] > 1 else [given])])]
    return answers if PEER["batch"] > 1 else answers[0]


if PEER.get("server") == "litserve":
    import litserve

    class Api(litserve.LitAPI):
        def setup(self, device):
            self.engine = engine(PEER["model"], PEER["threads"])

        def decode_request(self, request):
            return request["image"].file.read()

        def predict(self, given):
            return classify(self.engine, given)

    def serve():
        api = Api(max_batch_size=PEER["batch"], batch_timeout=0.002 * (PEER["batch"] > 1), api_path="/inference")
        server = litserve.LitServer(api, accelerator="cpu", workers_per_device=PEER["workers"], timeout=False)
        server.run(
            host="127.0.0.1", port=PEER["port"], num_api_servers=1, log_level="error", generate_client_file=False
        )

elif PEER.get("server") == "mosec":
    import mosec

    class Worker(mosec.Worker):
        def __init__(self):
            self.engine = engine(PEER["model"], PEER["threads"])

        def deserialize(self, data):
            return data

        def forward(self, given):
            return classify(self.engine, given)

    def serve():
        server = mosec.Server()
        server.append_worker(Worker, num=PEER["workers"], max_batch_size=PEER["batch"], max_wait_time=2)
        server.run()

else:

    def serve():
        import torch
        import transformers
        import uvicorn
        from fastapi import FastAPI, UploadFile

        torch.set_num_threads(PEER["threads"])
        module = transformers.AutoModelForImageClassification.from_pretrained(PEER["model"]).eval()
        app = FastAPI()

        @app.post("/inference")
        def inference(image: UploadFile):
            with torch.inference_mode():
                return best_five(module(torch.from_numpy(preprocess(image.file.read()))[None]).logits[0].numpy())

        uvicorn.run(app, host="127.0.0.1", port=PEER["port"], log_level="error")


if __name__ == "__main__":
    serve()
