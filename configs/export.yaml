run_dir: null
out: null   # null writes policy.onnx into the run directory
