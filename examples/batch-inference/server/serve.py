"""Answers each line of JSON, a list of texts, with a line that holds their embeddings.

It listens on a socket in the worker's own folder: on a port, workers that share a machine would collide.
"""

import json
import os
import socketserver

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

tokenizer = Tokenizer.from_file(hf_hub_download(os.environ["MODEL"], "tokenizer.json"))
tokenizer.enable_padding()
tokenizer.enable_truncation(256)
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = int(os.environ.get("OMP_NUM_THREADS", "0"))  # The worker's share of the cores.
model = onnxruntime.InferenceSession(hf_hub_download(os.environ["MODEL"], "onnx/model.onnx"), options)


def embed(texts: list[str]) -> list[list[float]]:
    encoded = tokenizer.encode_batch(texts)
    ids = np.array([text.ids for text in encoded], dtype=np.int64)
    mask = np.array([text.attention_mask for text in encoded], dtype=np.int64)
    tokens = model.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})[0]
    sums = (tokens * mask[..., None]).sum(axis=1)
    return (sums / np.linalg.norm(sums, axis=1, keepdims=True)).round(6).tolist()


class Handler(socketserver.StreamRequestHandler):
    def handle(self) -> None:
        for line in self.rfile:
            self.wfile.write(json.dumps(embed(json.loads(line))).encode() + b"\n")


print("Model loaded.")
socketserver.ThreadingUnixStreamServer("model.sock", Handler).serve_forever()
