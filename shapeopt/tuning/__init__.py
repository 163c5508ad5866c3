"""`--tune`: pick the alternatives of choices by the clock. The modules that time things import onnxruntime."""
