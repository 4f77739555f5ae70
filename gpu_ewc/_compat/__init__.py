"""Every private name of another library that gpu_ewc uses, in one module for each library.

tests/test_compat.py fails if one of them changes.
"""
