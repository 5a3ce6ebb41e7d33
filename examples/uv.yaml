name: uv

setup: |
  uv venv
  uv pip install cowsay

run: |
  source .venv/bin/activate
  cowsay --text "Hello from uv"
