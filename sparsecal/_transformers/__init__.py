"""What sparsecal relies on in transformers, beyond the names that it exports at its top level.

Each assumption has a test in tests/transformers_facts/, to fail when a new release breaks it. Only
`loading.py` and `auto.py` import transformers as they are imported themselves.
"""
