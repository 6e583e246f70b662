"""The names of five research repositories' `utils.py` files, with their faults fixed.

Delete that file and write `from steadyloop import classic as utils`. Importing this loads no optional library and
changes no global state.
"""
