# Fine-tunes a small Hugging Face model to sort support tickets, in about a minute on two CPUs. From this folder:
#
#     skyweb jobs launch task.yaml
#     skyweb jobs download ID result      # result/model is for `from_pretrained`
#
# After an eviction or the loss of its worker, it goes on from its last checkpoint. So does `skyweb jobs retry ID`
# after a failure. tickets.py makes the data.
name: fine-tune
workdir: .

resources:
  cpus: 2
  memory: 2+

envs:
  MODEL: sentence-transformers/all-MiniLM-L6-v2
  STEPS: 150

setup: pip install --quiet --no-compile torch==2.13.0 transformers==5.27.1 accelerate==1.16.0 peft==0.22.0

run: python train.py "$SKYWEB_OUTPUT" --model "$MODEL" --steps "$STEPS"
