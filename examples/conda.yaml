name: conda

setup: |
  conda create --quiet --name hello python=3.10 toolz

run: |
  conda activate hello
  python -c 'import platform, toolz; print("Python", platform.python_version(), "has toolz", toolz.__version__)'
