run_dir: null        # the run to export
checkpoint: latest   # or best, by evaluation return
trust: false         # lets a run that someone else made run the code that it names
out: null            # null writes policy.onnx into the run directory
