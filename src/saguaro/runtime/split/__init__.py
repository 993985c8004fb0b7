"""Runs a model that lies partly on a card and partly on the CPU.

The model's code knows nothing of this. Its pass is traced once (`stages.py`), and each op goes where its weights lie.
The card runs the pass, and each run of the CPU's ops is one op in it (`host_stage.py`). `passes.py` joins the two.
"""
