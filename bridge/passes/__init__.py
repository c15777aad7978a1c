"""The passes rewrite a graph into a faster one. `pipeline.py` lists them in order."""
