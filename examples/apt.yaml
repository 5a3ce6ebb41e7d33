name: apt

# The packages go into a layer that only this job sees, and that is deleted when it ends.
setup: |
  sudo apt-get update
  sudo apt-get install -y figlet

run: |
  figlet "Hello, apt"
