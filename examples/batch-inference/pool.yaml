# Each worker loads a sentence-embedding model once, and serves it to the jobs that land there.
# docs/guide/batch-inference.md has the commands, from make_tickets.py to gather.py.
pool:
  workers: 3

resources:
  cpus: 1+

workdir: server

envs:
  MODEL: Xenova/all-MiniLM-L6-v2

setup: |
  set -e
  pip install --quiet --no-compile 'onnxruntime<2' 'tokenizers<1' huggingface_hub numpy
  rm -f model.sock
  python serve.py &
  # The worker takes jobs once setup ends, so wait for the model, and fail if its server has died.
  until [ -S model.sock ]; do kill -0 $!; sleep 0.2; done

config:
  skyweb:
    # A worker gets no jobs while its server cannot embed a sentence.
    health_check: python3 health.py
    health_interval: 10s
