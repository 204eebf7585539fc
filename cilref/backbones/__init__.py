"""Networks other than the paper's ResNets: pretrained ones, and the audio-visual one."""
