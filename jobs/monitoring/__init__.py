"""What running jobs use: samples of CPU, memory and GPU, their charts, and the detection of idle GPUs."""
